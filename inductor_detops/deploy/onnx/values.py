"""What the ONNX translations share. Only the arguments of a translation know their dtype; its own values do not."""

from typing import Any

from onnxscript import ir
from onnxscript import opset18 as _opset

# The exporter records these calls on its own values, which onnxscript's annotations do not describe.
op: Any = _opset
Value = Any

FLOAT, DOUBLE, INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64


def onnx_dtype(*values: Value) -> ir.DataType:
    """``compute_dtype``, in ONNX's terms."""
    return DOUBLE if any(value.dtype == DOUBLE for value in values) else FLOAT


def constant(value: Any, dtype: ir.DataType) -> Value:
    return op.Constant(value=ir.tensor(value, dtype=dtype))


def length(value: Value, axis: int = 0) -> Value:
    """The size of one axis, as a scalar."""
    return op.Squeeze(op.Shape(value, start=axis, end=axis + 1))


def column(matrix: Value, index: int) -> Value:
    return op.Gather(matrix, index, axis=1)


def positions(mask: Value) -> Value:
    """Where a vector is true."""
    return op.Squeeze(op.NonZero(mask), [0])


def all_finite(boxes: Value) -> Value:
    """For each row of [N,4]."""
    zeros = op.Sub(boxes, boxes)
    return op.Not(op.IsNaN((column(zeros, 0) + column(zeros, 1)) + (column(zeros, 2) + column(zeros, 3))))


def require_constants(name: str, **options: object) -> None:
    for option, value in options.items():
        if isinstance(value, ir.Value):
            raise NotImplementedError(f"{name}: {option} varies between calls, but ONNX needs it to be a constant.")
