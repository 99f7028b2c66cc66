"""Pooling over whole cells: the maximum with its position, and the position-sensitive mean.

A program takes a tile of the pooled tensor, as in roi_align.py. Forward it reads each cell of its bins once and
writes each element and its index once. Backward it reads each element once, and adds it to the cell of the maximum or
spreads it over the bin. Bins are clipped to the map, which bounds the loops.

Exactness: cells are visited in the reference's order with its strict comparison, so ties and NaNs resolve alike. The
mean uses the forward's bins in both directions, so its backward is the true derivative.

Sharing: none forward. Backward, programs meet only in atomic additions to a zeroed buffer that none of them reads.
"""

from typing import Any

import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import Tiling, add_to_cells, divide, laid_out_for_adding, real, store_rounded, truncate
from .host import Host
from .rois import launch_on_bins, locate_tile, offsets, pooled_with_index, read_tile_rois

_FORWARD, _BACKWARD = Tiling("roi_pool"), Tiling("roi_pool_backward")
_PS_FORWARD, _PS_BACKWARD = Tiling("ps_roi_pool"), Tiling("ps_roi_pool_backward")


@triton.jit
def _round_half_away(value):
    whole = truncate(value)
    return whole + truncate(2 * (value - whole))


@triton.jit
def _clip(cell, limit):
    # Written so that the NaN of an overflowing side becomes zero.
    return tl.minimum(tl.where(cell > 0, tl.minimum(cell, 2147483520.0), 0).to(tl.int32), limit).to(tl.int32)


@triton.jit
def _span(low, high, index, bins, limit, valid, END_INCLUSIVE: tl.constexpr):
    # The first cell of bin `index` and how many cells it covers.
    start = _round_half_away(low)
    length = divide(tl.maximum(_round_half_away(high) - start + END_INCLUSIVE, 1.0), bins)
    begin = _clip(start + tl.floor(index.to(low.dtype) * length), limit)
    end = _clip(start + tl.ceil((index + 1).to(low.dtype) * length), limit)
    return begin, tl.where(valid, tl.maximum(end - begin, 0), 0)


@triton.jit
def detops_roi_pool(
    maps, maps_s0, maps_s1, maps_s2, maps_s3, rois, rois_s0, rois_s1,
    pooled, pooled_s0, pooled_s1, pooled_s2, pooled_s3, argmax,
    images, channels, height, width, roi_count, bins_y, bins_x,
    SCALE: tl.constexpr, FP64: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    roi, bin_y, bin_x, channel = locate_tile(channels, bins_y, bins_x, CHANNELS, ROWS)
    scale = real(SCALE, FP64)
    roi, image, valid, x1, y1, x2, y2 = read_tile_rois(rois, rois_s0, rois_s1, roi, roi_count, images, scale)
    top, rows = _span(y1, y2, bin_y, bins_y, height, valid, 1)
    left, columns = _span(x1, x2, bin_x, bins_x, width, valid, 1)

    element = offsets(roi, channel, bin_y, bin_x, pooled_s0, pooled_s1, pooled_s2, pooled_s3)
    best = tl.full(element.shape, -3.4028234663852886e38, scale.dtype)
    position = tl.full(element.shape, -1, tl.int32)
    most_columns = tl.max(columns)
    for row in range(tl.max(rows)):
        for column in range(most_columns):
            y, x = top + row, left + column
            mask = (channel < channels) & ((row < rows) & (column < columns))
            value = tl.load(maps + offsets(image, channel, y, x, maps_s0, maps_s1, maps_s2, maps_s3), mask, other=0)
            better = mask & (value.to(scale.dtype) > best)
            best = tl.where(better, value.to(scale.dtype), best)
            position = tl.where(better, (y * width + x).to(tl.int32), position)

    best = tl.where(valid, tl.where((rows > 0) & (columns > 0), best, 0), float("nan"))
    written = (roi < roi_count) & (channel < channels)
    store_rounded(pooled + element, best, written)
    tl.store(argmax + element, position, written)


@triton.jit
def detops_roi_pool_backward(
    maps, maps_s0, maps_s1, maps_s2, maps_s3, rois, rois_s0, rois_s1,
    pooled, pooled_s0, pooled_s1, pooled_s2, pooled_s3, argmax, argmax_s0, argmax_s1, argmax_s2, argmax_s3,
    images, channels, height, width, roi_count, bins_y, bins_x,
    SCALE: tl.constexpr, FP64: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    roi, bin_y, bin_x, channel = locate_tile(channels, bins_y, bins_x, CHANNELS, ROWS)
    scale = real(SCALE, FP64)
    roi, image, valid, _x1, _y1, _x2, _y2 = read_tile_rois(rois, rois_s0, rois_s1, roi, roi_count, images, scale)
    active = valid & (channel < channels)
    element = offsets(roi, channel, bin_y, bin_x, argmax_s0, argmax_s1, argmax_s2, argmax_s3)
    position = tl.load(argmax + element, active, other=-1)
    y, x = position // tl.maximum(width, 1), position % tl.maximum(width, 1)
    active &= (position >= 0) & (y < height) & (x < width)  # The caller's argmax may name no cell.
    element = offsets(roi, channel, bin_y, bin_x, pooled_s0, pooled_s1, pooled_s2, pooled_s3)
    incoming = tl.load(pooled + element, active, other=0).to(scale.dtype)
    cell = maps + offsets(image, channel, y, x, maps_s0, maps_s1, maps_s2, maps_s3)
    tl.atomic_add(cell, incoming, active, sem="relaxed")


@triton.jit
def detops_ps_roi_pool(
    maps, maps_s0, maps_s1, maps_s2, maps_s3, rois, rois_s0, rois_s1,
    pooled, pooled_s0, pooled_s1, pooled_s2, pooled_s3, mapping,
    images, channels, height, width, roi_count, bins_y, bins_x,
    SCALE: tl.constexpr, BACKWARD: tl.constexpr, FP64: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    roi, bin_y, bin_x, channel = locate_tile(channels, bins_y, bins_x, CHANNELS, ROWS)
    scale = real(SCALE, FP64)
    roi, image, valid, x1, y1, x2, y2 = read_tile_rois(rois, rois_s0, rois_s1, roi, roi_count, images, scale)
    listed = (roi < roi_count) & (channel < channels)
    element = offsets(roi, channel, bin_y, bin_x, pooled_s0, pooled_s1, pooled_s2, pooled_s3)
    source = (channel * bins_y + bin_y) * bins_x + bin_x
    top, rows = _span(y1, y2, bin_y, bins_y, tl.maximum(height - 1, 0), valid, 0)
    left, columns = _span(x1, x2, bin_x, bins_x, tl.maximum(width - 1, 0), valid, 0)
    area = tl.maximum(rows.to(scale.dtype) * columns.to(scale.dtype), 1.0)

    if BACKWARD:
        values = divide(tl.load(pooled + element, listed, other=0).to(scale.dtype), area)
        values = laid_out_for_adding(
            values, maps + offsets(image, source, top, left, maps_s0, maps_s1, maps_s2, maps_s3)
        )
    else:
        values = tl.zeros(element.shape, scale.dtype)
    most_columns = tl.max(columns)
    for row in range(tl.max(rows)):
        for column in range(most_columns):
            cell = maps + offsets(image, source, top + row, left + column, maps_s0, maps_s1, maps_s2, maps_s3)
            mask = listed & ((row < rows) & (column < columns))
            if BACKWARD:
                add_to_cells(cell, values, mask)
            else:
                values += tl.load(cell, mask, other=0).to(scale.dtype)

    if not BACKWARD:
        store_rounded(pooled + element, tl.where(valid, divide(values, area), float("nan")), listed)
        tl.store(mapping + element, source.to(tl.int32), listed)


def roi_pool(host: Host, maps: Any, rois: Any, scale: float, bins_y: Any, bins_x: Any) -> tuple[Any, Any]:
    _, channels, height, width = host.shape(maps)
    if isinstance(height * width, int) and height * width >= 2**31:
        raise RuntimeError(
            f"roi_pool: input has {height * width} cells in a channel, more than an int32 argmax can name."
        )
    pooled, argmax = pooled_with_index(host, maps, rois, channels, bins_y, bins_x)
    maps = host.channels_last_if_free(maps)
    launch_on_bins(
        host, detops_roi_pool, _FORWARD, maps, rois, pooled, scale, writes=["pooled", "argmax"], argmax=argmax
    )
    return pooled, argmax


def roi_pool_backward(host: Host, grad: Any, rois: Any, argmax: Any, *rest: Any) -> Any:
    sums = host.zeros(rest[-4:], compute_dtype(grad, rois))
    launch_on_bins(host, detops_roi_pool_backward, _BACKWARD, sums, rois, grad, 1.0, writes=["maps"], argmax=argmax)
    return host.cast(sums, grad.dtype)


def ps_roi_pool(host: Host, maps: Any, rois: Any, scale: float, bins_y: Any, bins_x: Any) -> tuple[Any, Any]:
    channels = host.floor_div(host.shape(maps)[1], bins_y * bins_x)
    pooled, mapping = pooled_with_index(host, maps, rois, channels, bins_y, bins_x)
    writes = ["pooled", "mapping"]
    launch_on_bins(
        host, detops_ps_roi_pool, _PS_FORWARD, maps, rois, pooled, scale, writes=writes, mapping=mapping, BACKWARD=False
    )
    return pooled, mapping


def ps_roi_pool_backward(host: Host, grad: Any, rois: Any, _mapping: Any, scale: float, *rest: Any) -> Any:
    sums = host.zeros(rest[-4:], compute_dtype(grad, rois))
    launch_on_bins(
        host, detops_ps_roi_pool, _PS_BACKWARD, sums, rois, grad, scale, writes=["maps"], mapping=None, BACKWARD=True
    )
    return host.cast(sums, grad.dtype)
