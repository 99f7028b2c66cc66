"""Building a package for the level of x86-64 that its program states, whatever the building CPU has."""

import itertools
import platform
import sys
from typing import Any

from .._compat.builds import codecache, cpp_builder, cpu_vec_isa
from .._compat.inductor import compile_fx, config, freezing, freezing_patterns, mkldnn_fusion
from .._compat.toolchain import stated_level
from .._core.cpu_levels import LEVELS, check_level, level_of
from .._core.registry import Registry
from ..torch_fixes.package_cpu import packages_check_the_cpu


class _Unprobed:
    """Inductor's probe would add what the building CPU has beyond the level, and fail on one that has less."""

    def __bool__(self) -> bool:
        return True


class _Avx2(_Unprobed, cpu_vec_isa.VecAVX2):
    pass


class _Avx512(_Unprobed, cpu_vec_isa.VecAVX512):  # type: ignore[misc]
    pass


_VECTORS: dict[str, list[Any]] = {"DEFAULT": [], "AVX2": [_Avx2()], "AVX512": [_Avx512(), _Avx2()]}


def stated_cpu(registry: Registry) -> None:
    """A program that was exported with `cpu=` is built for that level's instructions, with no prepacked weights."""
    registry.wrap(compile_fx, "compile_fx_aot", _for_its_level)
    registry.wrap(cpu_vec_isa, "valid_vec_isa_list", _vectors)
    registry.wrap(cpp_builder, "_get_optimization_cflags", _flags)  # Which are in the key of all that is cached.
    registry.wrap(freezing, "freezing_passes", _packing_nothing)
    registry.wrap(codecache, "get_device_information", _information)


def check_builder(level: str) -> None:
    if not packages_check_the_cpu():
        raise RuntimeError(
            f"A package for {level} must be built on x86-64 Linux, but this is {platform.machine()} {sys.platform}."
        )


def runs_here(level: str) -> bool:
    return {*map(str, _VECTORS[LEVELS[level]])} <= {*cpu_vec_isa.x86_isa_checker()}


def _for_its_level(stock: Any, module: Any, *args: Any, config_patches: Any = None, **kwargs: Any) -> Any:
    if not (level := level_of(module)):
        return stock(module, *args, config_patches=config_patches, **kwargs)
    check_level(level)
    check_builder(level)
    patches = dict(config_patches or {})
    # Inductor writes into the metadata, where earlier builds did too.
    metadata = patches.get("aot_inductor.metadata", config.aot_inductor.metadata)
    patches["aot_inductor.metadata"] = _without_vectors(metadata)
    is_tuned = any(patches.get(name, getattr(config, name)) for name in ("max_autotune", "max_autotune_gemm"))
    if is_tuned and not runs_here(level):
        raise RuntimeError(f"max_autotune would run code for {level}, which this CPU cannot. Leave that option out.")
    token = stated_level.set(level)
    try:
        return stock(module, *args, config_patches=patches, **kwargs)
    finally:
        stated_level.reset(token)


def _vectors(stock: Any) -> Any:
    return _VECTORS[LEVELS[level]] if (level := stated_level.get()) else stock()


def _flags(stock: Any, *args: Any, **kwargs: Any) -> tuple[list[str], list[str]]:
    compiling, linking = stock(*args, **kwargs)
    if level := stated_level.get():
        compiling = [*(flag for flag in compiling if not flag.startswith("march=")), f"march={level}"]
    return compiling, linking


def _packing_nothing(stock: Any, *args: Any) -> None:
    """oneDNN and MKL pack weights for the CPU that they find. ``cpp.weight_prepack`` is read only once a process."""
    freezing_patterns.lazy_init()
    changes = Registry()
    for table in freezing_patterns.pass_patterns if stated_level.get() else ():
        for entry in itertools.chain(*table.patterns.values()):
            if entry.extra_check.__module__ == mkldnn_fusion.__name__:
                changes.wrap(entry, "extra_check", lambda stock, match: False)
    try:
        stock(*args)
    finally:
        changes.undo()


def _information(stock: Any, *args: Any) -> dict[str, str]:
    return _without_vectors(stock(*args)) if stated_level.get() else stock(*args)


def _without_vectors(metadata: dict[str, str]) -> dict[str, str]:
    """The loader warns wherever its CPU's best differ from these. The package makes the right check itself."""
    return {key: value for key, value in metadata.items() if key != "AOTI_CPU_ISA"}
