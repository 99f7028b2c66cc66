"""The record of one fix."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.torch_version import TorchVersion

from .._core.registry import Change, Registry


@dataclass(frozen=True, kw_only=True)
class Fix(Change):
    since: str | None = None  # The first minor release of torch with the fault, if we support an earlier one.
    until: str | None = None  # The last.
    probe: Callable[[], bool] | None = None  # Whether this installation has it, where a version does not tell.
    report: str | None = None  # The address of PyTorch's issue.

    def needed(self) -> bool:
        minor = TorchVersion(".".join(torch.__version__.split(".")[:2]))
        return minor >= (self.since or minor) and minor <= (self.until or minor) and (not self.probe or self.probe())


def fix(**fields: Any) -> Callable[[Callable[[Registry], None]], Fix]:
    return functools.partial(Fix, **fields)
