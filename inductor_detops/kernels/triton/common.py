"""Arithmetic that rounds as the reference's does, and the shape of a program's tile.

Two rules hold in every kernel. An index is widened to int64 before it meets a stride. And no method is called on an
integer parameter, because Triton turns one that equals 1 into a Python number.
"""

from typing import Any

import triton
import triton.language as tl

from .host import Host, Tunable

# Triton runs a warp's lanes along whichever axis of a tile it knows to be contiguous: the channels of a channels-last
# tensor. Where it knows of none, as in NCHW, it takes the last axis, or before 3.7 the first. The rows go there.
ROWS_AXIS = tl.constexpr(int(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)))


def fitted(size: Any, least: int, most: int) -> int:
    """The side of a tile along an axis of ``size``: a power of two, and no longer than a known size needs."""
    return max(min(triton.next_power_of_2(size), most) if isinstance(size, int) else most, least)


class Tiling:
    """The tunable parameters of a kernel whose tile is channels by rows, a row being one position of the output."""

    def __init__(self, kernel: str, elements: int = 1024, channels: int = 32) -> None:
        self.channels = Tunable(f"{kernel}.channels", (channels, channels // 2, channels * 2))
        self.elements = Tunable(f"{kernel}.elements", (elements, elements // 2, elements * 2))
        self.warps = Tunable(f"{kernel}.warps", (4, 2, 8))

    def arguments(self, host: Host, channels: Any) -> dict[str, Any]:
        block = fitted(channels, 4, host.tuned(self.channels))
        return {"CHANNELS": block, "ROWS": host.tuned(self.elements) // block, "warps": host.tuned(self.warps)}


@triton.jit
def tile_axes(CHANNELS: tl.constexpr, ROWS: tl.constexpr):
    return tl.expand_dims(tl.arange(0, CHANNELS), ROWS_AXIS), tl.expand_dims(tl.arange(0, ROWS), 1 - ROWS_AXIS)


@triton.jit
def as_rows(vector):
    # What each row has is loaded as a vector. Loaded in this shape, a thread would read it again for each channel.
    return tl.expand_dims(vector, 1 - ROWS_AXIS)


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
def laid_out_for_adding(values, cells):
    # Triton keeps all that is computed from a load in that load's layout, and converts it at each atomic addition that
    # wants another, even in a loop. It carries no layout through a new axis, and an addition to such `cells` that never
    # happens lends the values its own. So they are converted once, here.
    never = tl.program_id(0) < 0
    unused = tl.atomic_add(tl.expand_dims(cells, 0), 0, never, sem="relaxed")
    return tl.where(never, unused, tl.expand_dims(values, 0))


@triton.jit
def add_to_cells(cells, values, mask):
    # `values` comes from `laid_out_for_adding`.
    tl.atomic_add(tl.expand_dims(cells, 0), values, tl.expand_dims(mask, 0), sem="relaxed")


@triton.jit
def visit_cell(cell, mask, weight, values, BACKWARD: tl.constexpr):
    if BACKWARD:
        add_to_cells(cell, values * weight, mask)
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
