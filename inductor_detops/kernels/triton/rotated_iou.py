"""The IoU of rotated boxes, by the integral in ``decompositions/rotated_iou.py``. A program writes a tile of pairs.

Sharing: none.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import divide, is_finite, load_corners, store_rounded
from .direction import direction
from .host import Host, Tunable

_ROWS = Tunable("rotated_iou.rows", (8, 4, 16))
_COLUMNS = Tunable("rotated_iou.columns", (32, 16, 64))
_WARPS = Tunable("rotated_iou.warps", (4, 2, 8))


@triton.jit
def load_rotated(pointer, stride, mask, dtype: tl.constexpr):
    # The centre, half of each side, the direction, and whether all are finite. If not, the box is an empty one.
    x, y, width, height = load_corners(pointer, stride, mask, dtype)
    degrees = tl.load(pointer + stride + stride + stride + stride, mask, other=0).to(dtype)
    finite = is_finite(x) & is_finite(y) & is_finite(width) & is_finite(height) & is_finite(degrees)
    cos, sin = direction(tl.where(finite, degrees, 0))
    width, height = tl.where(finite & (width > 0), width, 0), tl.where(finite & (height > 0), height, 0)
    return x, y, width * 0.5, height * 0.5, cos, sin, finite


@triton.jit
def _clamp(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _cut(start, end, limit):
    first, last, run = _clamp(start, -limit, limit), _clamp(end, -limit, limit), tl.where(start == end, 1, end - start)
    return first, last, _clamp((first - start) / run, 0.0, 1.0), _clamp((end - last) / run, 0.0, 1.0)


@triton.jit
def _edge(x1, y1, x2, y2, right, low):
    top, bottom, before, after = _cut(y1, y2, low)
    start, end, before, after = _cut(x1 + before * (x2 - x1), x2 - after * (x2 - x1), right)
    return (bottom - top) * (start + end + (start - end) * (before - after))


@triton.jit
def iou_of(a, b):
    dx, dy, w, h, right, low = a[0] - b[0], a[1] - b[1], a[2], a[3], b[2], b[3]
    x, y = dx * b[4] - dy * b[5], dx * b[5] + dy * b[4]
    cos, sin = a[4] * b[4] + a[5] * b[5], a[5] * b[4] - a[4] * b[5]
    c, s = tl.abs(cos), tl.abs(sin)
    meet = (tl.abs(x) < right + w * c + h * s) & (tl.abs(y) < low + w * s + h * c)
    meet &= (tl.abs(x * cos - y * sin) < w + right * c + low * s) & (
        tl.abs(x * sin + y * cos) < h + right * s + low * c
    )
    unit = tl.maximum(tl.maximum(w, h), tl.maximum(right, low))
    x, y, w, h, right, low = x / unit, y / unit, w / unit, h / unit, right / unit, low / unit
    x1, y1, x2, y2 = w * cos + h * sin, h * cos - w * sin, h * sin - w * cos, h * cos + w * sin
    both = _edge(x + x1, y + y1, x + x2, y + y2, right, low) + _edge(x + x2, y + y2, x - x1, y - y1, right, low)
    both += _edge(x - x1, y - y1, x - x2, y - y2, right, low) + _edge(x - x2, y - y2, x + x1, y + y1, right, low)
    both = tl.minimum(both * 0.125, tl.minimum(w * h, right * low))
    iou = tl.where(meet & (both > 0), tl.minimum(divide(both, w * h + right * low - both), 1.0), 0)
    return tl.where(a[6] & b[6], iou, float("nan"))


@triton.jit
def detops_rotated_iou(
    first, first_s0, first_s1, second, second_s0, second_s1, output, rows, columns,
    ALIGNED: tl.constexpr, FP64: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = tl.float64 if FP64 else tl.float32
    program, tiles = tl.program_id(0).to(tl.int64), (columns + COLUMNS - 1) // COLUMNS
    row = program // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if ALIGNED:
        a = load_rotated(first + column * first_s0, first_s1, column < columns, dtype)
    else:
        a = load_rotated(first + row * first_s0, first_s1, row < rows, dtype)
    b = load_rotated(second + column * second_s0, second_s1, column < columns, dtype)
    store_rounded(output + row * columns + column, iou_of(a, b), (row < rows) & (column < columns))


def rotated_iou(host: Host, first: Any, second: Any, aligned: bool) -> Any:
    rows, columns = 1 if aligned else host.shape(first)[0], host.shape(second)[0]
    output = host.empty([columns] if aligned else [rows, columns], first.dtype)
    down, across = host.tuned(_ROWS), host.tuned(_COLUMNS)
    tile = {"ROWS": 1, "COLUMNS": down * across} if aligned else {"ROWS": down, "COLUMNS": across}
    host.launch(
        detops_rotated_iou, host.ceil_div(rows, tile["ROWS"]) * host.ceil_div(columns, tile["COLUMNS"]),
        writes=["output"], first=first, second=second, output=output, rows=rows, columns=columns,
        ALIGNED=bool(aligned), FP64=compute_dtype(first, second) == torch.float64, warps=host.tuned(_WARPS), **tile,
    )  # fmt: skip
    return output
