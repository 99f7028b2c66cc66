"""RoIAlign of rotated boxes, launched as ``detops_roi_align_rotated``.

A program takes a tile of bins by channels, and a pyramid is one launch, as in ``roi_align``.

Sharing: forward, none. Backward adds atomically, into a map of zeros in at least fp32.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import Tiling, divide, is_finite, laid_out_for_adding, store_rounded, visit_cell
from .direction import direction
from .host import Host
from .rois import launch_on_rois, locate_roi, of_level, offsets, read_level, read_rois, samples_between

_FORWARD, _FORWARD_LAST = Tiling("roi_align_rotated"), Tiling("roi_align_rotated_channels_last", channels=128)
_BACKWARD = Tiling("roi_align_rotated_backward", channels=128)


@triton.jit
def _axis(side, index, bins, middle, reach, wanted, ALIGNED: tl.constexpr, SAMPLING_RATIO: tl.constexpr):
    # In the RoI's frame, where the map is within `reach` of `middle`: the first sample that may be on it, their
    # spacing, how many are left from there, how many the bin has, and the steps that the tile needs.
    side = side if ALIGNED else tl.maximum(side, 1.0)
    length = divide(side, bins)
    count = tl.zeros_like(length) + SAMPLING_RATIO if SAMPLING_RATIO > 0 else tl.maximum(tl.ceil(length), 0.0)
    start, spacing = index.to(side.dtype) * length - side * 0.5, divide(length, count)
    first, steps = samples_between(start, length, count, middle - reach, middle + reach, wanted, SAMPLING_RATIO)
    return start + (first + 0.5) * spacing, spacing, count - first, count, steps


@triton.jit
def _neighbours(position, size, stride):
    on_map = (position >= -1) & (position <= size) & (size > 0)
    position = tl.where(on_map, tl.minimum(tl.maximum(position, 0.0), size - 1.0), 0)
    low, high = tl.floor(position), tl.ceil(position)
    return on_map, low.to(tl.int64) * stride, high.to(tl.int64) * stride, position - low


@triton.jit
def _roi_align_rotated(
    maps, maps_s0, maps_s1, maps_s2, maps_s3, heights, widths, rois, rois_s0, rois_s1, levels, levels_s0,
    pooled, pooled_s0, pooled_s1, pooled_s2, pooled_s3, images, channels, bins_y, bins_x,
    SCALES: tl.constexpr, SAMPLING_RATIO: tl.constexpr, ALIGNED: tl.constexpr,
    BACKWARD: tl.constexpr, FP64: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    roi, bin_y, bin_x, channel = locate_roi(channels, bins_y, bins_x, CHANNELS, ROWS)
    level, scale = read_level(levels, levels_s0, roi, SCALES, len(maps), FP64)
    image, valid, x, y, across, down = read_rois(rois + roi * rois_s0, rois_s1, roi >= 0, images, scale)
    degrees = tl.load(rois + roi * rois_s0 + tl.full((), 5, tl.int64) * rois_s1).to(scale.dtype)
    valid &= is_finite(degrees)
    element = offsets(roi, channel, bin_y, bin_x, pooled_s0, pooled_s1, pooled_s2, pooled_s3)
    is_bin = bin_y < bins_y
    active = is_bin & (channel < channels)
    if ~valid | (level < 0) | (level >= len(maps)):
        if not BACKWARD:
            store_rounded(pooled + element, tl.where(valid, 0.0, float("nan")), active)
        return

    height, width, zero = of_level(heights, level), of_level(widths, level), tl.zeros_like(scale)
    cos, sin = direction(degrees)
    if ALIGNED:
        x, y = x - 0.5, y - 0.5
    dx, dy, reach = (zero + width - 1) * 0.5 - x, (zero + height - 1) * 0.5 - y, (zero + height + width) * 0.5 + 2
    rows = _axis(down, bin_y, bins_y, dx * sin + dy * cos, reach, is_bin, ALIGNED, SAMPLING_RATIO)
    columns = _axis(across, bin_x, bins_x, dx * cos - dy * sin, reach, is_bin, ALIGNED, SAMPLING_RATIO)
    count = tl.maximum(rows[3] * columns[3], 1.0)

    plane = of_level(maps, level) + image * of_level(maps_s0, level) + channel * of_level(maps_s1, level)
    stride_y, stride_x = of_level(maps_s2, level), of_level(maps_s3, level)
    if BACKWARD:
        values = divide(tl.load(pooled + element, active, other=0).to(scale.dtype), count)
        values = laid_out_for_adding(values, plane + offsets(0, 0, bin_y, bin_x, 0, 0, stride_y, stride_x))
    else:
        values = tl.zeros(element.shape, scale.dtype)
    for i in range(rows[4]):
        for j in range(columns[4]):
            v, u = rows[0] + i * rows[1], columns[0] + j * columns[1]
            on_y, above, below, lower = _neighbours(v * cos - u * sin + y, height, stride_y)
            on_x, before, after, right = _neighbours(v * sin + u * cos + x, width, stride_x)
            mask = active & (on_y & on_x & (i < rows[2]) & (j < columns[2]))
            values = visit_cell(plane + (above + before), mask, (1 - lower) * (1 - right), values, BACKWARD)
            values = visit_cell(plane + (above + after), mask, (1 - lower) * right, values, BACKWARD)
            values = visit_cell(plane + (below + before), mask, lower * (1 - right), values, BACKWARD)
            values = visit_cell(plane + (below + after), mask, lower * right, values, BACKWARD)
    if not BACKWARD:
        store_rounded(pooled + element, divide(values, count), active)


def _launch(host: Host, pyramid: list[Any], rois: Any, levels: Any, pooled: Any, scales: Any, *options: Any) -> None:
    sampling_ratio, aligned, backward = options
    tiling = _BACKWARD if backward else _FORWARD_LAST if host.strides(pyramid[0])[1] == 1 else _FORWARD
    launch_on_rois(
        host, _roi_align_rotated, tiling, pyramid, rois, pooled, scales, writes=["maps" if backward else "pooled"],
        levels=levels, SAMPLING_RATIO=max(int(sampling_ratio), 0), ALIGNED=bool(aligned), BACKWARD=backward,
    )  # fmt: skip


def roi_align_rotated(host: Host, pyramid: Sequence[Any], rois: Any, levels: Any, scales: Any, *rest: Any) -> Any:
    size = [host.shape(rois)[0], host.shape(pyramid[0])[1], *rest[:2]]
    pooled = host.empty(size, pyramid[0].dtype, host.wants_channels_last())
    _launch(host, list(map(host.channels_last_if_free, pyramid)), rois, levels, pooled, scales, *rest[2:], False)
    return pooled


def roi_align_rotated_backward(host: Host, grad: Any, rois: Any, levels: Any, scales: Any, *rest: Any) -> list[Any]:
    images, heights, widths, *options = rest
    sizes = ([images, host.shape(grad)[1], *extent] for extent in zip(heights, widths, strict=True))
    sums = [host.zeros(size, compute_dtype(grad, rois), channels_last=True) for size in sizes]
    _launch(host, sums, rois, levels, grad, scales, *options, True)
    return [host.cast(level, grad.dtype) for level in sums]
