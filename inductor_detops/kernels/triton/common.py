"""Arithmetic that rounds as the reference's does, and the shape of a program's tile.

Two rules hold in every kernel. An index is widened to int64 before it meets a stride. And no method is called on an
integer parameter, because Triton turns one that equals 1 into a Python number.
"""

from typing import Any

import triton
import triton.language as tl

# Triton runs a warp's lanes along whichever axis of a tile it knows to be contiguous: the channels of a channels-last
# tensor. Where it knows of none, as in NCHW, it takes the last axis, or before 3.7 the first. The rows go there.
ROWS_AXIS = tl.constexpr(int(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)))


def tile_shape(channels: Any) -> dict[str, Any]:
    """A tile is channels by rows, a row being one output position of one RoI or image."""
    block = min(max(triton.next_power_of_2(channels), 4), 32) if isinstance(channels, int) else 32
    return {"CHANNELS": block, "ROWS": 1024 // block}


@triton.jit
def tile_axes(CHANNELS: tl.constexpr, ROWS: tl.constexpr):
    return tl.expand_dims(tl.arange(0, CHANNELS), ROWS_AXIS), tl.expand_dims(tl.arange(0, ROWS), 1 - ROWS_AXIS)


@triton.jit
def sum_channels(tile):
    return tl.sum(tile, 1 - ROWS_AXIS, keep_dims=True)


@triton.jit
def real(TEXT: tl.constexpr, FP64: tl.constexpr):
    return tl.full((), float(TEXT), tl.float64 if FP64 else tl.float32)


@triton.jit
def divide(dividend, divisor):
    # In fp32 the operator is up to two units in the last place off.
    divisor = tl.zeros_like(dividend) + divisor
    return dividend / divisor if dividend.dtype == tl.float64 else tl.div_rn(dividend, divisor)


@triton.jit
def truncate(value):
    return tl.where(value < 0, tl.ceil(value), tl.floor(value))


@triton.jit
def is_finite(value):
    return tl.abs(value) < float("inf")


@triton.jit
def add_product(total, value, weight):
    return tl.fma(value.to(total.dtype), tl.broadcast_to(weight, total.shape), total)


@triton.jit
def visit_cell(cell, mask, weight, values, BACKWARD: tl.constexpr):
    if BACKWARD:
        tl.atomic_add(cell, values * weight, mask, sem="relaxed")
    else:
        values = add_product(values, tl.load(cell, mask, other=0), weight)
    return values


@triton.jit
def store_rounded(pointer, value, mask):
    # Not every target converts fp64 to half precision in one step, and neither does the reference.
    if pointer.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    tl.store(pointer, value.to(pointer.dtype.element_ty), mask)


@triton.jit
def load_corners(pointer, stride, mask, dtype: tl.constexpr):
    x1 = tl.load(pointer, mask, other=0).to(dtype)
    y1 = tl.load(pointer + stride, mask, other=0).to(dtype)
    x2 = tl.load(pointer + stride + stride, mask, other=0).to(dtype)
    y2 = tl.load(pointer + stride + stride + stride, mask, other=0).to(dtype)
    return x1, y1, x2, y2
