"""ATen ops that a detector meets and that onnxscript translates wrongly or not at all. Each says what the fault is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .values import INT64, Value, constant, onnx_dtype, op

aten = torch.ops.aten


def _amin(self: Value, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
    """onnxscript's ``amin`` and ``amax`` fail if ``dim`` is left out."""
    return op.ReduceMin(self, dim or None, keepdims=keepdim)


def _amax(self: Value, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
    return op.ReduceMax(self, dim or None, keepdims=keepdim)


def _stable_sort(self: Value, stable: bool = True, dim: int = -1, descending: bool = False) -> tuple[Value, Value]:
    """onnxscript has none. ``TopK`` gives ties to the lower index, but has no place for a NaN, which is the largest."""
    if not len(self.shape):
        return op.Identity(self), constant(0, INT64)
    axis, is_floating = dim % len(self.shape), self.dtype.is_floating_point()
    dtype = onnx_dtype(self) if is_floating else INT64

    def order_of(keys: Value) -> Value:
        return op.TopK(keys, op.Shape(self, start=axis, end=axis + 1), axis=axis, largest=int(descending))[1]

    keys = op.Cast(self, to=dtype)
    if is_floating:
        nan = op.IsNaN(keys)
        order = order_of(op.Where(nan, constant(0.0, dtype), keys))
        flags = op.GatherElements(op.Cast(nan, to=INT64), order, axis=axis)
        order = op.GatherElements(order, order_of(flags), axis=axis)
    else:
        order = order_of(keys)
    return op.GatherElements(self, order, axis=axis), order


FIXES: dict[Any, Callable[..., Any]] = {
    aten.amin.default: _amin,
    aten.amax.default: _amax,
    aten.sort.stable: _stable_sort,
}
