"""RoIAlign on one map or on a pyramid, and its position-sensitive form, forward and backward in one kernel.

A program takes 1,024 elements of the pooled tensor: 32 bins by 32 channels, or more bins of fewer channels. It works
out each sample's position once for all its channels. Forward it reads four cells a sample and writes each element
once. Backward it reads each element once and adds to those four cells. A pyramid takes one launch a level, in which a
program with no RoI on that level leaves after reading its ``levels``, so the host never learns which RoI goes where.

Sharing: forward, an element belongs to one program of one launch, the first launch taking the RoIs that name no level.
Backward, programs meet only in atomic additions to a zeroed fp32 or fp64 buffer that none of them reads. Their order
varies from run to run; roi_align_ordered.py is the backward whose order does not.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import divide, real, store_rounded, visit_cell
from .host import Host
from .roi_align_ordered import ordered_backward
from .rois import (
    launch_on_bins,
    locate_tile,
    offsets,
    on_this_level,
    pooled_with_index,
    read_rois,
    sample_position,
    samples_between,
    split_axis,
)


@triton.jit
def _neighbours(start, length, count, sample, size, stride):
    on_map, position = sample_position(start, length, count, sample, size)
    low = tl.minimum(position.to(tl.int32), size - 1)
    high = tl.minimum(low + 1, size - 1)
    return on_map, low.to(tl.int64) * stride, high.to(tl.int64) * stride, position - low.to(position.dtype)


@triton.jit
def detops_roi_align(
    maps, maps_s0, maps_s1, maps_s2, maps_s3, rois, rois_s0, rois_s1, levels, levels_s0,
    pooled, pooled_s0, pooled_s1, pooled_s2, pooled_s3, mapping,
    images, channels, height, width, roi_count, bins_y, bins_x,
    SCALE: tl.constexpr, LEVEL: tl.constexpr, LEVELS: tl.constexpr, SAMPLING_RATIO: tl.constexpr, ALIGNED: tl.constexpr,
    BY_POSITION: tl.constexpr, BACKWARD: tl.constexpr, FP64: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    roi, bin_y, bin_x, channel = locate_tile(channels, bins_y, bins_x, CHANNELS, ROWS)
    owned, on_level = on_this_level(levels, levels_s0, roi, roi_count, LEVEL, LEVELS)
    if tl.max(owned.to(tl.int32)) == 0:
        return

    scale = real(SCALE, FP64)
    image, valid, x1, y1, x2, y2 = read_rois(rois + roi * rois_s0, rois_s1, owned, images, scale)
    wanted = valid & on_level
    top, bin_height, count_y = split_axis(y1, y2, bin_y, bins_y, ALIGNED, SAMPLING_RATIO)
    left, bin_width, count_x = split_axis(x1, x2, bin_x, bins_x, ALIGNED, SAMPLING_RATIO)
    first_y, steps_y = samples_between(top, bin_height, count_y, -1, height, wanted, SAMPLING_RATIO)
    first_x, steps_x = samples_between(left, bin_width, count_x, -1, width, wanted, SAMPLING_RATIO)
    if BY_POSITION:
        count = count_y * count_x  # A bin with no samples is 0 / 0 here, as in the reference.
        source = (channel * bins_y + bin_y) * bins_x + bin_x
    else:
        count = tl.maximum(count_y * count_x, 1.0)
        source = channel

    element = offsets(roi, channel, bin_y, bin_x, pooled_s0, pooled_s1, pooled_s2, pooled_s3)
    active = wanted & (channel < channels)
    if BACKWARD:
        values = divide(tl.load(pooled + element, active, other=0).to(scale.dtype), count)
    else:
        values = tl.zeros(element.shape, scale.dtype)
    plane = maps + source * maps_s1 + image * maps_s0
    for step_y in range(steps_y):
        on_y, above, below, down = _neighbours(top, bin_height, count_y, first_y + step_y, height, maps_s2)
        for step_x in range(steps_x):
            on_x, before, after, across = _neighbours(left, bin_width, count_x, first_x + step_x, width, maps_s3)
            mask = active & (on_y & on_x)
            values = visit_cell(plane + (above + before), mask, (1 - down) * (1 - across), values, BACKWARD)
            values = visit_cell(plane + (above + after), mask, (1 - down) * across, values, BACKWARD)
            values = visit_cell(plane + (below + before), mask, down * (1 - across), values, BACKWARD)
            values = visit_cell(plane + (below + after), mask, down * across, values, BACKWARD)

    if not BACKWARD:
        written = owned & (channel < channels)
        store_rounded(pooled + element, tl.where(valid, divide(values, count), float("nan")), written)
        if BY_POSITION:
            tl.store(mapping + element, source.to(tl.int32), written)


def _launch(
    host: Host, maps: Any, rois: Any, pooled: Any, scale: float, sampling_ratio: int, aligned: bool, **changes: Any
) -> None:
    options = {"levels": None, "LEVEL": 0, "LEVELS": 1, "mapping": None, "BY_POSITION": False, "BACKWARD": False}
    options |= {**changes, "SAMPLING_RATIO": max(int(sampling_ratio), 0), "ALIGNED": bool(aligned)}
    writes = ["maps"] if options["BACKWARD"] else ["pooled", "mapping"]
    launch_on_bins(host, detops_roi_align, maps, rois, pooled, scale, writes=writes, **options)


def multiscale_roi_align(
    host: Host, pyramid: Sequence[Any], rois: Any, levels: Any, scales: Sequence[float], *rest: Any
) -> Any:
    size = [host.shape(rois)[0], host.shape(pyramid[0])[1], *rest[:2]]
    pooled = host.empty(size, pyramid[0].dtype, host.wants_channels_last())
    for level, (maps, scale) in enumerate(zip(pyramid, scales, strict=True)):
        maps = host.channels_last_if_free(maps)
        _launch(host, maps, rois, pooled, scale, *rest[2:], levels=levels, LEVEL=level, LEVELS=len(scales))
    return pooled


def multiscale_roi_align_backward(
    host: Host, grad: Any, rois: Any, levels: Any, scales: Sequence[float], images: Any, *rest: Any
) -> list[Any]:
    heights, widths, *options = rest
    results = []
    for level, (scale, *extent) in enumerate(zip(scales, heights, widths, strict=True)):
        size = [images, host.shape(grad)[1], *extent]
        # Channels-last, so that the additions of a warp fall into one line of the cache.
        if torch.are_deterministic_algorithms_enabled():
            sums = host.empty(size, grad.dtype, channels_last=True)
            ordered_backward(host, sums, rois, levels, level, grad, scale, *options)
        else:
            sums = host.zeros(size, compute_dtype(grad, rois), channels_last=True)
            on_level = {"levels": levels, "LEVEL": level, "LEVELS": len(scales)}
            _launch(host, sums, rois, grad, scale, *options, **on_level, BACKWARD=True)
        results.append(host.cast(sums, grad.dtype))
    return results


def roi_align(host: Host, maps: Any, rois: Any, scale: float, *rest: Any) -> Any:
    return multiscale_roi_align(host, [maps], rois, None, [scale], *rest)


def roi_align_backward(host: Host, grad: Any, rois: Any, scale: float, *rest: Any) -> Any:
    images, _, height, width, *options = rest[2:]
    return multiscale_roi_align_backward(host, grad, rois, None, [scale], images, [height], [width], *options)[0]


def ps_roi_align(host: Host, maps: Any, rois: Any, scale: float, bins_y: Any, bins_x: Any, ratio: int) -> Any:
    channels = host.floor_div(host.shape(maps)[1], bins_y * bins_x)
    pooled, mapping = pooled_with_index(host, maps, rois, channels, bins_y, bins_x)
    _launch(host, maps, rois, pooled, scale, ratio, True, mapping=mapping, BY_POSITION=True)
    return pooled, mapping


def ps_roi_align_backward(host: Host, grad: Any, rois: Any, _mapping: Any, scale: float, *rest: Any) -> Any:
    sums = host.zeros(rest[-4:], compute_dtype(grad, rois))
    _launch(host, sums, rois, grad, scale, rest[2], True, BY_POSITION=True, BACKWARD=True)
    return host.cast(sums, grad.dtype)
