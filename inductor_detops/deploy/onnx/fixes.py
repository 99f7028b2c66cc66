"""ATen ops that a detector meets and that onnxscript translates wrongly. Each says what the fault is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .values import Value, op

aten = torch.ops.aten


def _amin(self: Value, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
    """onnxscript's ``amin`` and ``amax`` fail if ``dim`` is left out."""
    return op.ReduceMin(self, dim or None, keepdims=keepdim)


def _amax(self: Value, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
    return op.ReduceMax(self, dim or None, keepdims=keepdim)


FIXES: dict[Any, Callable[..., Any]] = {aten.amin.default: _amin, aten.amax.default: _amax}
