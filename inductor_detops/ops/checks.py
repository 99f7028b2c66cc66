"""Argument checks that several ops share. A message says what came and what was expected."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true

from .._compat.dispatcher import check
from .._core.precision import FLOATING

ROI_ADVICE = ": a batch index and x1, y1, x2, y2 in each row. Boxes with none go in a list of one [L,4] tensor an image"
_ROTATED_ADVICE = ": a batch index, centre x, centre y, width, height and angle in each row"


def _require(condition: Any, short: str, message: Callable[[], str]) -> None:
    """Dynamo traces the public functions. It cannot format a symbolic size, and in torch 2.11 takes no closure."""
    if not torch.compiler.is_dynamo_compiling():
        check(condition, message)
    elif not guard_or_true(condition):
        raise RuntimeError(short)
    else:
        check(condition, lambda: "An argument of a function in inductor_detops.ops has a wrong size.")


def check_shape(op: str, name: str, tensor: Tensor, expected: Sequence[Any], advice: str = "") -> None:
    """A string in ``expected`` names a size that is free."""

    def message() -> str:
        wanted, given = (",".join(map(str, sizes)) for sizes in (expected, tensor.shape))
        return f"{op}: {name} has shape [{given}], but [{wanted}] was expected{advice}."

    short = f"{op}: {name} has the wrong shape{advice}."
    _require(tensor.dim() == len(expected), short, message)
    for size, wanted in zip(tensor.shape, expected, strict=True):
        if not isinstance(wanted, str):
            _require(size == wanted, short, message)


def check_floating(op: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOATING:
            raise RuntimeError(
                f"{op}: {name} has dtype {tensor.dtype}, but float16, bfloat16, float32 or float64 was expected."
            )


def check_dtype(op: str, name: str, tensor: Tensor, expected: torch.dtype) -> None:
    if tensor.dtype != expected:
        raise RuntimeError(f"{op}: {name} has dtype {tensor.dtype}, but {expected} was expected.")


def check_same_device(op: str, **tensors: Tensor | None) -> None:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items() if tensor is not None)
    for name, other in others:
        if other != device:
            raise RuntimeError(f"{op}: {name} is on {other}, but {first} is on {device}. Move them to one device.")


def check_per_row(op: str, name: str, rows: Tensor, **columns: Tensor | None) -> None:
    for key, column in columns.items():
        if column is not None:
            check_shape(op, key, column, rows.shape[:1], f", one for each of the {name}")
            if column.is_complex():
                raise RuntimeError(f"{op}: {key} has dtype {column.dtype}, but must be real.")
    check_same_device(op, **{name: rows}, **columns)


def check_at_least(op: str, minimum: int, **values: Any) -> None:
    for name, value in values.items():
        short = f"{op}: {name} must be at least {minimum}."
        _require(value >= minimum, short, lambda: f"{op}: {name} is {value}, but must be at least {minimum}.")  # noqa: B023


def check_scales(op: str, *scales: Any) -> None:
    for scale in scales:
        if isinstance(scale, float) and not math.isfinite(scale):
            raise RuntimeError(f"{op}: a spatial scale is {scale}, but must be finite.")


def check_rois(op: str, rois: Tensor, rotated: bool = False, /, **pooled: Tensor) -> None:
    """``pooled`` names the feature maps, or the gradient of the result."""
    check_shape(op, "rois", rois, ("K", 5 + rotated), _ROTATED_ADVICE if rotated else ROI_ADVICE)
    for name, tensor in pooled.items():
        check_shape(op, name, tensor, ("N", "C", "H", "W"))
    check_floating(op, **pooled, rois=rois)
    check_same_device(op, **pooled, rois=rois)
