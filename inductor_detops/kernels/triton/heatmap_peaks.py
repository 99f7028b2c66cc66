"""The peak of each heatmap after a bicubic resize to its detection's size, without storing the resized map.

A few programs share a heatmap, so that one large detection does not hold up the launch. They take its bands of rows in
turn, blend each pixel from sixteen cells of a map that stays in the cache, and leave their best. A second launch picks
the best of those. Sizes are read on the device, so the grid does not depend on them.

Exactness: positions, weights and the order of the sums are those of ``kernels/cpu/heatmap_peaks.h``. The first of equal
values wins and NaN ranks highest, as in argmax. Two pixels that differ by a rounding error may change places.

Sharing: none.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import divide
from .host import Host, Tunable

_PARTS = Tunable("heatmap_peaks.parts", (4, 1, 2, 8, 16))
_ROWS = Tunable("heatmap_peaks.rows", (16, 8, 32))
_COLUMNS = Tunable("heatmap_peaks.columns", (32, 16, 64))
_WARPS = Tunable("heatmap_peaks.warps", (8, 4))
_HEATMAPS = 64  # For each program of the second launch.


@triton.jit
def _side(pointer, dtype: tl.constexpr):
    size = tl.load(pointer).to(dtype)
    return tl.where(size >= 1, tl.minimum(size, 32768.0), 1).to(tl.int32)


@triton.jit
def _tap(base, fraction, cells, stride, TAP: tl.constexpr):
    # PyTorch's cubic kernel, whose sharpness is -0.75.
    d = tl.abs(fraction - TAP)
    weight = (1.25 * d - 2.25) * d * d + 1 if TAP == 0 or TAP == 1 else ((-0.75 * d + 3.75) * d - 6) * d + 3
    return tl.minimum(tl.maximum(base + TAP, 0), cells - 1).to(tl.int64) * stride, weight


@triton.jit
def _taps(pixel, step, cells, stride):
    # The offsets and the weights of the four cells that each pixel blends along one axis.
    at = step * (pixel.to(step.dtype) + 0.5) - 0.5
    base, fraction = tl.floor(at).to(tl.int32), at - tl.floor(at)
    return (
        _tap(base, fraction, cells, stride, -1), _tap(base, fraction, cells, stride, 0),
        _tap(base, fraction, cells, stride, 1), _tap(base, fraction, cells, stride, 2),
    )  # fmt: skip


@triton.jit
def _first_best(values, pixels, AXIS: tl.constexpr):
    is_nan = values != values
    any_nan = tl.max(is_nan.to(tl.int32), AXIS, keep_dims=True) > 0
    largest = tl.max(tl.where(is_nan, float("-inf"), values), AXIS, keep_dims=True)
    first = tl.min(tl.where(tl.where(any_nan, is_nan, values == largest), pixels, 1 << 30), AXIS, keep_dims=True)
    return tl.where(any_nan, float("nan"), largest), first


@triton.jit
def detops_heatmap_search(
    maps, maps_s0, maps_s1, maps_s2, maps_s3, sizes, sizes_s0, sizes_s1, values, pixels, keypoints, rows, columns,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A pixel is named by y * 2**15 + x, which orders them as the rows of the resized map would.
    dtype: tl.constexpr = values.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    detection, part = program // PARTS // keypoints, (program % PARTS).to(tl.int32)
    cells = maps + detection * maps_s0 + program // PARTS % keypoints * maps_s1
    width, height = _side(sizes + detection * sizes_s0, dtype), _side(sizes + detection * sizes_s0 + sizes_s1, dtype)
    zero = tl.full((), 0, dtype)
    step_y, step_x = divide(zero + rows, height), divide(zero + columns, width)

    best, place = tl.full((ROWS, COLUMNS), float("-inf"), dtype), tl.full((ROWS, COLUMNS), 0, tl.int32)
    for top in range(part * ROWS, height, PARTS * ROWS):
        # Beyond the edge a lane repeats the last pixel, so nothing needs a mask.
        y = tl.minimum(top + tl.arange(0, ROWS), height - 1)[:, None]
        down = _taps(y, step_y, rows, maps_s2)
        for left in range(0, width, COLUMNS):
            x = tl.minimum(left + tl.arange(0, COLUMNS), width - 1)[None, :]
            across = _taps(x, step_x, columns, maps_s3)
            value = tl.full((ROWS, COLUMNS), 0, dtype)
            for i in tl.static_range(4):
                line, stretched = cells + down[i][0], zero
                for j in tl.static_range(4):
                    stretched += across[j][1] * tl.load(line + across[j][0]).to(dtype)
                value = tl.fma(stretched, tl.broadcast_to(down[i][1], value.shape), value)
            better = (best == best) & ~(value <= best)
            best, place = tl.where(better, value, best), tl.where(better, y * 32768 + x, place)

    best, place = _first_best(best, place, 0)
    best, place = _first_best(best, place, 1)
    own = program + tl.full((1, 1), 0, tl.int64)
    tl.store(values + own, best)
    tl.store(pixels + own, place)


@triton.jit
def detops_heatmap_pick(values, pixels, peaks, count, PARTS: tl.constexpr, HEATMAPS: tl.constexpr):
    heatmap = tl.program_id(0).to(tl.int64) * HEATMAPS + tl.arange(0, HEATMAPS)[:, None]
    part, listed = heatmap * PARTS + tl.arange(0, PARTS)[None, :], heatmap < count
    _, place = _first_best(tl.load(values + part, listed, other=0), tl.load(pixels + part, listed, other=0), 1)
    tl.store(peaks + 2 * heatmap, (place % 32768).to(tl.int64), listed)
    tl.store(peaks + 2 * heatmap + 1, (place // 32768).to(tl.int64), listed)


def heatmap_peaks(host: Host, maps: Any, sizes: Any) -> Any:
    detections, keypoints, rows, columns = host.shape(maps)
    count, parts = detections * keypoints, host.tuned(_PARTS)
    values, pixels = (host.empty([count, parts], dtype) for dtype in (compute_dtype(maps, sizes), torch.int32))
    peaks = host.empty([detections, keypoints, 2], torch.int64)
    host.launch(
        detops_heatmap_search, count * parts, writes=["values", "pixels"], warps=host.tuned(_WARPS),
        maps=maps, sizes=sizes, values=values, pixels=pixels, keypoints=keypoints, rows=rows, columns=columns,
        PARTS=parts, ROWS=host.tuned(_ROWS), COLUMNS=host.tuned(_COLUMNS),
    )  # fmt: skip
    host.launch(
        detops_heatmap_pick, host.ceil_div(count, _HEATMAPS), writes=["peaks"],
        values=values, pixels=pixels, peaks=peaks, count=count, PARTS=parts, HEATMAPS=_HEATMAPS,
    )  # fmt: skip
    return peaks
