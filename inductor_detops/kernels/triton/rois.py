"""The geometry that the RoI kernels share: a program's tile, its RoIs, and where a bin's samples fall.

Positions are the reference's expressions in its precision, so the same samples fall on and off the map.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import Tiling, as_rows, divide, fitted, is_finite, load_corners, real, tile_axes
from .host import Host


def _sizes(host: Host, maps: Any, rois: Any, pooled: Any) -> dict[str, Any]:
    sizes = dict(zip(("roi_count", "channels", "bins_y", "bins_x"), host.shape(pooled), strict=True))
    return {**sizes, "images": host.shape(maps)[0], "FP64": compute_dtype(maps, rois, pooled) == torch.float64}


def launch_on_bins(
    host: Host, kernel: Any, tiling: Tiling, maps: Any, rois: Any, pooled: Any, scale: float, **more: Any
) -> None:
    """Launches a kernel whose programs tile ``pooled`` as :func:`locate_tile` reads it."""
    roi_count, channels, bins_y, bins_x = host.shape(pooled)
    height, width = host.shape(maps)[2:]
    tile = tiling.arguments(host, channels)
    programs = host.ceil_div(roi_count * bins_y * bins_x, tile["ROWS"]) * host.ceil_div(channels, tile["CHANNELS"])
    host.launch(
        kernel, programs, maps=maps, rois=rois, pooled=pooled, height=height, width=width, SCALE=float(scale),
        **_sizes(host, maps, rois, pooled), **tile, **more,
    )  # fmt: skip


def launch_on_rois(
    host: Host, kernel: Any, tiling: Tiling, pyramid: list[Any], rois: Any, pooled: Any, scales: Any, **more: Any
) -> None:
    """The same for :func:`locate_roi`. The kernel gets a tuple of each thing that a level has."""
    roi_count, channels, bins_y, bins_x = host.shape(pooled)
    heights, widths = ([host.shape(maps)[axis] for maps in pyramid] for axis in (2, 3))
    tile = tiling.arguments(host, channels)
    tile["ROWS"] = fitted(bins_y * bins_x, 2, tile["ROWS"])
    programs = roi_count * host.ceil_div(bins_y * bins_x, tile["ROWS"]) * host.ceil_div(channels, tile["CHANNELS"])
    host.launch(
        kernel, programs, maps=pyramid, rois=rois, pooled=pooled, heights=heights, widths=widths,
        SCALES=[float(scale) for scale in scales], **_sizes(host, pyramid[0], rois, pooled), **tile, **more,
    )  # fmt: skip


def pooled_with_index(host: Host, maps: Any, rois: Any, channels: Any, bins_y: Any, bins_x: Any) -> tuple[Any, Any]:
    size = [host.shape(rois)[0], channels, bins_y, bins_x]
    return host.empty(size, maps.dtype), host.empty(size, torch.int32)


@triton.jit
def locate_tile(channels, bins_y, bins_x, CHANNELS: tl.constexpr, ROWS: tl.constexpr):
    # The rows' RoIs as a vector, the bin of each row, and the channels. Rows and channels may run past the end.
    program, bins = tl.program_id(0).to(tl.int64), bins_y * bins_x
    channel_blocks = (channels + CHANNELS - 1) // CHANNELS
    first = program // channel_blocks * ROWS
    row = (first % bins).to(tl.int32) + tl.arange(0, ROWS)
    channel = program % channel_blocks * CHANNELS + tile_axes(CHANNELS, ROWS)[0]
    return first // bins + row // bins, as_rows(row % bins // bins_x), as_rows(row % bins % bins_x), channel


@triton.jit
def locate_roi(channels, bins_y, bins_x, CHANNELS: tl.constexpr, ROWS: tl.constexpr):
    # For a tile within one RoI: that RoI, the bin of each row, and the channels. Either may run past the end.
    channel, row = tile_axes(CHANNELS, ROWS)
    program, row_blocks = tl.program_id(0), (bins_y * bins_x + ROWS - 1) // ROWS
    channel_blocks = (channels + CHANNELS - 1) // CHANNELS
    row += program % row_blocks * ROWS
    channel += (program // row_blocks % channel_blocks).to(tl.int64) * CHANNELS
    return (program // row_blocks // channel_blocks).to(tl.int64), row // bins_x, row % bins_x, channel


@triton.jit
def read_level(levels, stride, roi, SCALES: tl.constexpr, LEVELS: tl.constexpr, FP64: tl.constexpr):
    # A RoI's level, and the scale of its map or else of the first.
    level = tl.full((), 0, tl.int64) if levels is None else tl.load(levels + roi * stride)
    scale = real(SCALES[0], FP64)
    for index in tl.static_range(1, LEVELS):
        scale = tl.where(level == index, real(SCALES[index], FP64), scale)
    return level, scale


@triton.jit
def of_level(items, level):
    item = items[0]
    for index in tl.static_range(1, len(items)):
        item = tl.where(level == index, items[index], item)
    return item


@triton.jit
def offsets(first, channel, y, x, s0, s1, s2, s3):
    return (first * s0 + y.to(tl.int64) * s2 + x.to(tl.int64) * s3) + channel * s1


@triton.jit
def read_rois(row, stride, mask, images, scale):
    # A RoI is valid if it is finite and names an image. Any other reads as an empty one on image 0.
    index = tl.load(row, mask, other=-1).to(scale.dtype)
    x1, y1, x2, y2 = load_corners(row + stride, stride, mask, scale.dtype)
    x1, y1, x2, y2 = x1 * scale, y1 * scale, x2 * scale, y2 * scale
    valid = (index > -1) & (index < images) & is_finite(x1) & is_finite(y1) & is_finite(x2) & is_finite(y2)
    image = tl.where(valid, index, 0).to(tl.int64)
    valid &= image < images
    return image, valid, tl.where(valid, x1, 0), tl.where(valid, y1, 0), tl.where(valid, x2, 0), tl.where(valid, y2, 0)


@triton.jit
def read_tile_rois(rois, rois_s0, rois_s1, roi, roi_count, images, scale):
    # From the vector of a tile's RoIs, each row's RoI and all that `read_rois` says of it.
    image, valid, x1, y1, x2, y2 = read_rois(rois + roi * rois_s0, rois_s1, roi < roi_count, images, scale)
    return as_rows(roi), as_rows(image), as_rows(valid), as_rows(x1), as_rows(y1), as_rows(x2), as_rows(y2)


@triton.jit
def split_axis(low, high, index, bins, ALIGNED: tl.constexpr, SAMPLING_RATIO: tl.constexpr):
    # The start and the length of bin `index`, and how many samples it takes.
    if ALIGNED:
        start = low - 0.5
        length = divide((high - 0.5) - start, bins)
    else:
        start = low
        length = divide(tl.maximum(high - low, 1.0), bins)
    count = tl.zeros_like(length) + SAMPLING_RATIO if SAMPLING_RATIO > 0 else tl.ceil(length)
    return start + index.to(length.dtype) * length, length, count


@triton.jit
def samples_between(start, length, count, low, high, wanted, SAMPLING_RATIO: tl.constexpr):
    # The first sample of each bin that may lie in [low, high], and a number of steps that takes every wanted bin past
    # its last. Adaptive samples are over half a cell apart, so that number is bounded however long a bin is.
    if SAMPLING_RATIO > 0:
        first = tl.zeros_like(start)
        steps = tl.full((), SAMPLING_RATIO, tl.int32)
    else:
        spacing = length / count
        first = tl.maximum(tl.floor((low - start) / spacing - 0.5), 0.0)
        between = tl.minimum(tl.ceil((high - start) / spacing + 0.5), count) - first
        steps = tl.max(tl.where(wanted & (between > 0), tl.minimum(between, 2.0 * (high - low) + 4), 0).to(tl.int32))
    return first, steps


@triton.jit
def sample_position(start, length, count, sample, size):
    # Whether the sample exists and counts as on the map, and its position clamped into the map.
    position = start + divide((sample + 0.5) * length, count)
    on_map = (sample < count) & (position >= -1) & (position <= size) & (size > 0)
    return on_map, tl.where(on_map, tl.minimum(tl.maximum(position, 0.0), size - 1.0), 0)
