"""What an exported file says about itself, beside the model. A file from elsewhere has no label, and runs without."""

import json
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

import torch

KEY = "inductor_detops"
_X86_LEVELS = ("DEFAULT", "AVX2", "AVX512")


@dataclass(frozen=True)
class Label:
    """``cpu`` is the system, architecture and instruction set that a package was built for.

    A package that ``checks_cpu`` compares every instruction itself, as it is loaded. ``resize`` holds the fields of a
    ``Resize``, for a model that does not scale pictures itself. ``thresholds`` are the model's own, for a file that
    takes them as inputs.
    """

    title: str = ""
    categories: Sequence[str] = ()
    trained: bool = True
    cpu: Sequence[str] = ()
    resize: Sequence[int] = ()
    checks_cpu: bool = False
    max_images: int = 0
    thresholds: Sequence[float] = ()

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str | None) -> "Label":
        stored = json.loads(text or "{}")
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def suits_this_cpu(self) -> bool:
        *machine, level = this_cpu()
        if self.checks_cpu:
            return list(self.cpu[:2]) == machine
        levels = _X86_LEVELS[: _X86_LEVELS.index(level)] if level in _X86_LEVELS else ()
        return not self.cpu or list(self.cpu) in ([*machine, known] for known in (*levels, level))


def this_cpu() -> list[str]:
    return [sys.platform, platform.machine(), torch.backends.cpu.get_cpu_capability()]
