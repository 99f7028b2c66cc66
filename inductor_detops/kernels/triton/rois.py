"""The geometry that the RoI kernels share: a program's tile, its RoIs, and where a bin's samples fall.

Positions are the reference's expressions in its precision, so the same samples fall on and off the map.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import divide, is_finite, load_corners, tile_axes, tile_shape
from .host import Host


def launch_on_bins(host: Host, kernel: Any, maps: Any, rois: Any, pooled: Any, scale: float, **more: Any) -> None:
    """Launches a kernel whose programs tile ``pooled`` as :func:`locate_tile` reads it."""
    roi_count, channels, bins_y, bins_x = host.shape(pooled)
    images, _, height, width = host.shape(maps)
    tile = tile_shape(channels)
    programs = host.ceil_div(roi_count * bins_y * bins_x, tile["ROWS"]) * host.ceil_div(channels, tile["CHANNELS"])
    host.launch(
        kernel, programs, maps=maps, rois=rois, pooled=pooled,
        images=images, channels=channels, height=height, width=width, roi_count=roi_count, bins_y=bins_y, bins_x=bins_x,
        SCALE=float(scale), FP64=compute_dtype(maps, rois, pooled) == torch.float64, **tile, **more,
    )  # fmt: skip


def pooled_with_index(host: Host, maps: Any, rois: Any, channels: Any, bins_y: Any, bins_x: Any) -> tuple[Any, Any]:
    size = [host.shape(rois)[0], channels, bins_y, bins_x]
    return host.empty(size, maps.dtype), host.empty(size, torch.int32)


@triton.jit
def locate_tile(channels, bins_y, bins_x, CHANNELS: tl.constexpr, ROWS: tl.constexpr):
    # The RoI and the bin of each row, and the channels. Either may run past the end.
    channel, row = tile_axes(CHANNELS, ROWS)
    program, bins = tl.program_id(0).to(tl.int64), bins_y * bins_x
    channel_blocks = (channels + CHANNELS - 1) // CHANNELS
    first = program // channel_blocks * ROWS
    row += (first % bins).to(tl.int32)
    channel = program % channel_blocks * CHANNELS + channel
    return first // bins + row // bins, row % bins // bins_x, row % bins % bins_x, channel


@triton.jit
def on_this_level(levels, stride, roi, roi_count, LEVEL: tl.constexpr, LEVELS: tl.constexpr):
    # The RoIs whose result this launch writes, and those that read its map. The first takes the RoIs of no level too.
    owned = roi < roi_count
    on_level = owned
    if levels is not None:
        level = tl.load(levels + roi * stride, owned, other=0)
        on_level = owned & (level == LEVEL)
        owned &= tl.where((level >= 0) & (level < LEVELS), level, 0) == LEVEL
    return owned, on_level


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
