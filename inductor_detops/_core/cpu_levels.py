"""The levels of x86-64 that a package can be built for, and where a program keeps its own."""

from typing import Any

# Each with its vector instructions, as ``torch.backends.cpu.get_cpu_capability`` names them.
LEVELS = {"x86-64-v2": "DEFAULT", "x86-64-v3": "AVX2", "x86-64-v4": "AVX512"}
_KEY = "detops_cpu"


def check_level(level: object) -> None:
    if level is not None and level not in list(LEVELS):
        raise ValueError(
            f"cpu is {level!r}, but must be one of {', '.join(LEVELS)}, or None for the CPU that builds the package."
        )


def level_of(module: Any) -> str | None:
    """Of a program's graph module, or of its ``module()``."""
    return module.meta.get("custom", {}).get(_KEY)


def state_level(module: Any, level: str | None) -> None:
    """PyTorch keeps ``custom`` when it saves, loads or decomposes a program."""
    if level:
        module.meta["custom"] = {**module.meta.get("custom", {}), _KEY: level}
