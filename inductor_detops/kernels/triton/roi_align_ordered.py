"""The deterministic backward of RoIAlign: each cell of the map gathers its own gradient, RoI after RoI.

A program owns 8 × 8 cells of one image in 32 channels. It reads the whole list of RoIs, 128 at a time, and for each RoI
near its cells multiplies that RoI's gradient, [channels, bins], by the weights of its cells, [bins, cells]. So a RoI's
gradient is read once for each tile that it touches, every cell is written once, and there is no workspace.

Sharing: none. A sum has one owner and one order. A gradient that is not finite spoils all the tiles that its RoI
touches, since it meets the zero weights too.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import divide, real, store_rounded
from .host import Host, Tunable
from .rois import offsets, read_rois, sample_position, samples_between, split_axis

_TILE = {
    "SIDE": Tunable("roi_align_ordered.side", (8, 4)),
    "CHANNELS": Tunable("roi_align_ordered.channels", (32, 16, 64)),
    "BINS": Tunable("roi_align_ordered.bins", (16, 32)),
    "SCAN": Tunable("roi_align_ordered.scan", (128, 256, 512)),
}
_WARPS = Tunable("roi_align_ordered.warps", (4, 8))


@triton.jit
def _is_near(low, high, first_cell, SIDE: tl.constexpr):
    # Alignment or the least side moves a sample by up to one cell, and a sample reaches one cell further.
    return (tl.minimum(low, high) < first_cell + SIDE + 3) & (tl.maximum(low, high) > first_cell - 3)


@triton.jit
def _axis_weights(
    low, high, index, bins, cell, first_cell, size,
    ALIGNED: tl.constexpr, SAMPLING_RATIO: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    # The share of each cell, [1, cells], in each bin, [bins, 1], along one axis.
    start, length, count = split_axis(low, high, index, bins, ALIGNED, SAMPLING_RATIO)
    first, steps = samples_between(
        start, length, count, first_cell - 1, first_cell + SIDE, index < bins, SAMPLING_RATIO
    )
    weights = tl.zeros((index.shape[0], cell.shape[1]), start.dtype)
    for step in range(steps):
        on_map, position = sample_position(start, length, count, first + step, size)
        weights += tl.where(on_map, tl.maximum(1 - tl.abs(position - cell.to(start.dtype)), 0.0), 0)
    return weights * divide(tl.zeros_like(count) + 1, tl.maximum(count, 1.0))


@triton.jit
def detops_roi_align_ordered(
    maps, maps_s0, maps_s1, maps_s2, maps_s3, rois, rois_s0, rois_s1, levels, levels_s0,
    grad, grad_s0, grad_s1, grad_s2, grad_s3, images, channels, height, width, roi_count, bins_y, bins_x,
    SCALE: tl.constexpr, LEVEL: tl.constexpr, SAMPLING_RATIO: tl.constexpr, ALIGNED: tl.constexpr, FP64: tl.constexpr,
    SIDE: tl.constexpr, CHANNELS: tl.constexpr, BINS: tl.constexpr, SCAN: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    channel_blocks = (channels + CHANNELS - 1) // CHANNELS
    tiles_y, tiles_x = (height + SIDE - 1) // SIDE, (width + SIDE - 1) // SIDE
    channel = (program % channel_blocks).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    tile = program // channel_blocks
    left, top = (tile % tiles_x * SIDE).to(tl.int32), (tile // tiles_x % tiles_y * SIDE).to(tl.int32)
    image = (tile // tiles_x // tiles_y).to(tl.int64)
    y = top + tl.arange(0, SIDE * SIDE)[None, :] // SIDE
    x = left + tl.arange(0, SIDE * SIDE)[None, :] % SIDE

    scale = real(SCALE, FP64)
    lane = tl.arange(0, SCAN)
    sums = tl.zeros((CHANNELS, SIDE * SIDE), scale.dtype)
    for first_roi in range(0, roi_count, SCAN):
        scanned = first_roi + lane.to(tl.int64)
        listed = scanned < roi_count
        if levels is not None:
            listed &= tl.load(levels + scanned * levels_s0, listed, other=-1) == LEVEL
        owner, valid, x1s, y1s, x2s, y2s = read_rois(rois + scanned * rois_s0, rois_s1, listed, images, scale)
        near = valid & (owner == image) & _is_near(y1s, y2s, top, SIDE) & _is_near(x1s, x2s, left, SIDE)
        hit = tl.min(tl.where(near, lane, SCAN), 0)
        while hit < SCAN:
            roi = first_roi + hit.to(tl.int64)
            _image, _valid, x1, y1, x2, y2 = read_rois(rois + roi * rois_s0, rois_s1, hit < SCAN, images, scale)
            for first_bin in range(0, bins_y * bins_x, BINS):
                row = first_bin + tl.arange(0, BINS)[:, None]
                weights = _axis_weights(y1, y2, row // bins_x, bins_y, y, top, height, ALIGNED, SAMPLING_RATIO, SIDE)
                weights *= _axis_weights(x1, x2, row % bins_x, bins_x, x, left, width, ALIGNED, SAMPLING_RATIO, SIDE)
                column = first_bin + tl.arange(0, BINS)[None, :]
                element = offsets(roi, channel, column // bins_x, column % bins_x, grad_s0, grad_s1, grad_s2, grad_s3)
                incoming = tl.load(grad + element, (channel < channels) & (column < bins_y * bins_x), other=0)
                sums = tl.dot(incoming.to(sums.dtype), weights, sums, input_precision="ieee", out_dtype=sums.dtype)
            hit = tl.min(tl.where(near & (lane > hit), lane, SCAN), 0)

    cell = maps + offsets(image, channel, y, x, maps_s0, maps_s1, maps_s2, maps_s3)
    store_rounded(cell, sums, (channel < channels) & (y < height) & (x < width))


def ordered_backward(
    host: Host, maps: Any, rois: Any, levels: Any, level: int, grad: Any, scale: float, ratio: int, aligned: bool
) -> None:
    """Fills ``maps`` with the gradient of one level."""
    images, channels, height, width = host.shape(maps)
    roi_count, _, bins_y, bins_x = host.shape(grad)
    tile = {name: host.tuned(parameter) for name, parameter in _TILE.items()}
    tiles = images * host.ceil_div(height, tile["SIDE"]) * host.ceil_div(width, tile["SIDE"])
    host.launch(
        detops_roi_align_ordered, tiles * host.ceil_div(channels, tile["CHANNELS"]), writes=["maps"],
        maps=maps, rois=rois, levels=levels, grad=grad, roi_count=roi_count, bins_y=bins_y, bins_x=bins_x,
        images=images, channels=channels, height=height, width=width,
        SCALE=float(scale), LEVEL=level, SAMPLING_RATIO=max(int(ratio), 0), ALIGNED=bool(aligned),
        FP64=compute_dtype(grad, rois) == torch.float64, warps=host.tuned(_WARPS), **tile,
    )  # fmt: skip
