"""RoIAlign on one map or on a pyramid, and its position-sensitive form, forward and backward in one kernel.

A program takes a tile of one RoI's bins by channels: 32 by 32, or 8 by 128 on channels-last maps. It works out each
sample's position once for all its channels. Forward it reads four cells a sample and writes each element once. Backward
it reads each element once and adds to those four cells. A pyramid is one launch, ``detops_roi_align``, whose programs
pick the address, sizes and scale of their RoI's level. If that names no map they write their zeros and leave.

Sharing: forward, none. Backward, programs meet only in atomic additions to zeroed fp32 or fp64 buffers that none of
them reads. Their order varies from run to run; roi_align_ordered.py is the backward whose order does not.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import Tiling, divide, laid_out_for_adding, store_rounded, visit_cell
from .host import Host
from .roi_align_ordered import ordered_backward
from .rois import (
    launch_on_rois,
    locate_roi,
    of_level,
    offsets,
    pooled_with_index,
    read_level,
    read_rois,
    sample_position,
    samples_between,
    split_axis,
)

_FORWARD, _FORWARD_LAST = Tiling("roi_align"), Tiling("roi_align_channels_last", channels=128)
_BACKWARD = Tiling("roi_align_backward", channels=128)
_PS_FORWARD, _PS_BACKWARD = Tiling("ps_roi_align"), Tiling("ps_roi_align_backward")


@triton.jit
def _neighbours(start, length, count, sample, size, stride):
    on_map, position = sample_position(start, length, count, sample, size)
    low = tl.minimum(position.to(tl.int32), size - 1)
    high = tl.minimum(low + 1, size - 1)
    return on_map, low.to(tl.int64) * stride, high.to(tl.int64) * stride, position - low.to(position.dtype)


@triton.jit
def _roi_align(
    maps, maps_s0, maps_s1, maps_s2, maps_s3, heights, widths, rois, rois_s0, rois_s1, levels, levels_s0,
    pooled, pooled_s0, pooled_s1, pooled_s2, pooled_s3, mapping, images, channels, bins_y, bins_x,
    SCALES: tl.constexpr, SAMPLING_RATIO: tl.constexpr, ALIGNED: tl.constexpr, BY_POSITION: tl.constexpr,
    BACKWARD: tl.constexpr, FP64: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    roi, bin_y, bin_x, channel = locate_roi(channels, bins_y, bins_x, CHANNELS, ROWS)
    level, scale = read_level(levels, levels_s0, roi, SCALES, len(maps), FP64)
    image, valid, x1, y1, x2, y2 = read_rois(rois + roi * rois_s0, rois_s1, roi >= 0, images, scale)
    element = offsets(roi, channel, bin_y, bin_x, pooled_s0, pooled_s1, pooled_s2, pooled_s3)
    source = (channel * bins_y + bin_y) * bins_x + bin_x if BY_POSITION else channel
    is_bin = bin_y < bins_y
    active = is_bin & (channel < channels)
    if mapping is not None:
        tl.store(mapping + element, source.to(tl.int32), active)
    if ~valid | (level < 0) | (level >= len(maps)):
        if not BACKWARD:
            store_rounded(pooled + element, tl.where(valid, 0.0, float("nan")), active)
        return

    height, width = of_level(heights, level), of_level(widths, level)
    top, bin_height, count_y = split_axis(y1, y2, bin_y, bins_y, ALIGNED, SAMPLING_RATIO)
    left, bin_width, count_x = split_axis(x1, x2, bin_x, bins_x, ALIGNED, SAMPLING_RATIO)
    first_y, steps_y = samples_between(top, bin_height, count_y, -1, height, is_bin, SAMPLING_RATIO)
    first_x, steps_x = samples_between(left, bin_width, count_x, -1, width, is_bin, SAMPLING_RATIO)
    # By position, a bin with no samples is 0 / 0, as in the reference.
    count = count_y * count_x if BY_POSITION else tl.maximum(count_y * count_x, 1.0)

    plane = of_level(maps, level) + image * of_level(maps_s0, level) + source * of_level(maps_s1, level)
    stride_y, stride_x = of_level(maps_s2, level), of_level(maps_s3, level)
    if BACKWARD:
        values = divide(tl.load(pooled + element, active, other=0).to(scale.dtype), count)
        values = laid_out_for_adding(values, plane + offsets(0, 0, bin_y, bin_x, 0, 0, stride_y, stride_x))
    else:
        values = tl.zeros(element.shape, scale.dtype)
    for step_y in range(steps_y):
        on_y, above, below, down = _neighbours(top, bin_height, count_y, first_y + step_y, height, stride_y)
        for step_x in range(steps_x):
            on_x, before, after, across = _neighbours(left, bin_width, count_x, first_x + step_x, width, stride_x)
            mask = active & (on_y & on_x)
            values = visit_cell(plane + (above + before), mask, (1 - down) * (1 - across), values, BACKWARD)
            values = visit_cell(plane + (above + after), mask, (1 - down) * across, values, BACKWARD)
            values = visit_cell(plane + (below + before), mask, down * (1 - across), values, BACKWARD)
            values = visit_cell(plane + (below + after), mask, down * across, values, BACKWARD)
    if not BACKWARD:
        store_rounded(pooled + element, divide(values, count), active)


def _launch(
    host: Host, tiling: Tiling, pyramid: list[Any], rois: Any, pooled: Any, scales: Sequence[float],
    sampling_ratio: int, aligned: bool, **changes: Any,
) -> None:  # fmt: skip
    options: dict[str, Any] = {"levels": None, "mapping": None, "BY_POSITION": False, "BACKWARD": False}
    options |= {**changes, "SAMPLING_RATIO": max(int(sampling_ratio), 0), "ALIGNED": bool(aligned)}
    writes = ["maps"] if options["BACKWARD"] else ["pooled", "mapping"]
    launch_on_rois(host, _roi_align, tiling, pyramid, rois, pooled, scales, writes=writes, **options)


def multiscale_roi_align(
    host: Host, pyramid: Sequence[Any], rois: Any, levels: Any, scales: Sequence[float], *rest: Any
) -> Any:
    size = [host.shape(rois)[0], host.shape(pyramid[0])[1], *rest[:2]]
    pooled = host.empty(size, pyramid[0].dtype, host.wants_channels_last())
    pyramid = [host.channels_last_if_free(maps) for maps in pyramid]
    tiling = _FORWARD_LAST if host.strides(pyramid[0])[1] == 1 else _FORWARD
    _launch(host, tiling, pyramid, rois, pooled, scales, *rest[2:], levels=levels)
    return pooled


def multiscale_roi_align_backward(
    host: Host, grad: Any, rois: Any, levels: Any, scales: Sequence[float], images: Any, *rest: Any
) -> list[Any]:
    heights, widths, *options = rest
    sizes = [[images, host.shape(grad)[1], *extent] for extent in zip(heights, widths, strict=True)]
    # Channels-last, so that the additions of a warp fall into one line of the cache.
    if torch.are_deterministic_algorithms_enabled():
        sums = [host.empty(size, grad.dtype, channels_last=True) for size in sizes]
        for level, (maps, scale) in enumerate(zip(sums, scales, strict=True)):
            ordered_backward(host, maps, rois, levels, level, grad, scale, *options)
    else:
        sums = [host.zeros(size, compute_dtype(grad, rois), channels_last=True) for size in sizes]
        _launch(host, _BACKWARD, sums, rois, grad, scales, *options, levels=levels, BACKWARD=True)
    return [host.cast(maps, grad.dtype) for maps in sums]


def roi_align(host: Host, maps: Any, rois: Any, scale: float, *rest: Any) -> Any:
    return multiscale_roi_align(host, [maps], rois, None, [scale], *rest)


def roi_align_backward(host: Host, grad: Any, rois: Any, scale: float, *rest: Any) -> Any:
    images, _, height, width, *options = rest[2:]
    return multiscale_roi_align_backward(host, grad, rois, None, [scale], images, [height], [width], *options)[0]


def ps_roi_align(host: Host, maps: Any, rois: Any, scale: float, bins_y: Any, bins_x: Any, ratio: int) -> Any:
    channels = host.floor_div(host.shape(maps)[1], bins_y * bins_x)
    pooled, mapping = pooled_with_index(host, maps, rois, channels, bins_y, bins_x)
    _launch(host, _PS_FORWARD, [maps], rois, pooled, [scale], ratio, True, mapping=mapping, BY_POSITION=True)
    return pooled, mapping


def ps_roi_align_backward(host: Host, grad: Any, rois: Any, _mapping: Any, scale: float, *rest: Any) -> Any:
    sums = host.zeros(rest[-4:], compute_dtype(grad, rois))
    _launch(host, _PS_BACKWARD, [sums], rois, grad, [scale], rest[2], True, BY_POSITION=True, BACKWARD=True)
    return host.cast(sums, grad.dtype)
