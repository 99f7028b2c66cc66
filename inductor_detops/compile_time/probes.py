"""Inductor builds a program for every vector instruction set of the CPU, and then uses the first that works."""

import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from .._compat.builds import cpu_vec_isa
from .._core.registry import Registry

_probing = threading.RLock()  # A probe changes its set's flags while it runs.


def lazy_probes(registry: Registry) -> None:
    """Inductor tries the C++ compiler on x86's instruction sets only until it finds the one that it will use."""
    registry.wrap(cpu_vec_isa, "valid_vec_isa_list", _lazy)


def _lazy(stock: Any) -> Any:
    if sys.platform == "linux" and (flags := cpu_vec_isa.x86_isa_checker()):
        return _Working([each for each in cpu_vec_isa.supported_vec_isa_list if {*str(each).split()} <= {*flags}])
    with _probing:
        return stock()


class _Working(Sequence[Any]):
    """Those of the sets that pass their probe, which is what asking for their truth runs."""

    def __init__(self, sets: list[Any]) -> None:
        self._sets = sets

    def __iter__(self) -> Iterator[Any]:
        return filter(_works, self._sets)

    def __bool__(self) -> bool:
        return any(map(_works, self._sets))

    def __len__(self) -> int:
        return sum(map(_works, self._sets))

    def __getitem__(self, index: Any) -> Any:
        return next(iter(self)) if index == 0 and self else list(self)[index]


def _works(instructions: Any) -> bool:
    with _probing:
        return bool(instructions)
