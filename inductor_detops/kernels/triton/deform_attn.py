"""Multi-scale deformable attention. A program takes some rows, each one head of one query, and walks their points.

It cannot raise without waiting for the host, so shapes that do not fit the values give NaN and no gradient.

Sharing: forward, none. Backward adds the values' gradient atomically, into zeros in at least fp32.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import Tiling, add_product, is_finite, real, store_rounded, sum_channels, tile_axes
from .host import Host

# The backward needs more registers for each element.
_FORWARD, _BACKWARD = Tiling("ms_deform_attn"), Tiling("ms_deform_attn_backward", elements=256)


@triton.jit
def _fits(shapes, levels, cells):
    total, fits = tl.full((), 0, tl.int64), tl.full((), 1, tl.int1)
    for level in range(levels):
        height, width = tl.load(shapes + 2 * level), tl.load(shapes + 2 * level + 1)
        total += height * width
        fits &= (height > 0) & (width > 0) & (height <= cells) & (width <= cells)
    return fits & (total == cells)


@triton.jit
def _side(location, size, wanted, FAR: tl.constexpr):
    # One of the two cells around a location along an axis: whether it is on the map, its index and its share.
    position = tl.where(wanted & (tl.abs(location) < 2), location, -2) * size.to(location.dtype) - 0.5
    low = tl.floor(position)
    cell = low.to(tl.int64) + FAR
    return (cell >= 0) & (cell < size), cell, position - low if FAR else 1 - (position - low)


@triton.jit
def detops_deform_attn(
    value, value_s0, value_s1, value_s2, value_s3, shapes, locations, weights, result,
    value_grad, locations_grad, weights_grad, rows, queries, heads, channels, cells, levels, points,
    FP64: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    # Backward, `result` is the incoming gradient, and a program takes every block of channels for each point.
    BACKWARD: tl.constexpr = value_grad is not None
    lane, row = tile_axes(CHANNELS, ROWS)
    zero, program, blocks = real("0", FP64), tl.program_id(0).to(tl.int64), (channels + CHANNELS - 1) // CHANNELS
    if BACKWARD:
        row, first, last = program * ROWS + row, 0, blocks
    else:
        row, first, last = program // blocks * ROWS + row, program % blocks, program % blocks + 1
    image, head, listed = row // heads // queries, row % heads, row < rows
    table = value + image * value_s0 + head * value_s2
    fits = _fits(shapes, levels, cells)
    total, sound, start = tl.zeros((row + lane).shape, zero.dtype), listed & fits, tl.full((), 0, tl.int64)
    for level in range(levels):
        height, width = tl.load(shapes + 2 * level), tl.load(shapes + 2 * level + 1)
        for index in range(points):
            point = (row * levels + level) * points + index
            x = tl.load(locations + 2 * point, listed, other=0).to(zero.dtype)
            y = tl.load(locations + 2 * point + 1, listed, other=0).to(zero.dtype)
            weight = tl.load(weights + point, listed, other=0).to(zero.dtype)
            wanted = listed & fits & is_finite(x) & is_finite(y) & is_finite(weight)
            sound, weight = sound & wanted, tl.where(wanted, weight, 0)
            by_weight, by_x, by_y = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
            for corner in tl.static_range(4):
                on_y, line, down = _side(y, height, wanted, corner // 2)
                on_x, column, across = _side(x, width, wanted, corner % 2)
                cell, dot = start + line * width + column, tl.zeros_like(x)
                for block in range(first, last):
                    channel = block * CHANNELS + lane.to(tl.int64)
                    mask = (wanted & on_y & on_x) & (channel < channels)
                    values = tl.load(table + cell * value_s1 + channel * value_s3, mask, other=0)
                    if BACKWARD:
                        incoming = tl.load(result + row * channels + channel, mask, other=0).to(zero.dtype)
                        dot += sum_channels(values.to(zero.dtype) * incoming)
                        sums = value_grad + ((image * cells + cell) * heads + head) * channels + channel
                        tl.atomic_add(sums, incoming * (weight * down * across), mask, sem="relaxed")
                    else:
                        total = add_product(total, values, weight * down * across)
                by_weight += dot * down * across
                by_x += dot * down * (corner % 2 * 2 - 1)
                by_y += dot * across * (corner // 2 * 2 - 1)
            if BACKWARD:
                store_rounded(locations_grad + 2 * point, by_x * weight * width.to(zero.dtype), listed)
                store_rounded(locations_grad + 2 * point + 1, by_y * weight * height.to(zero.dtype), listed)
                store_rounded(weights_grad + point, by_weight, listed)
        start += height * width
    if not BACKWARD:
        own = first * CHANNELS + lane
        store_rounded(result + row * channels + own, tl.where(sound, total, float("nan")), listed & (own < channels))


def _launch(host: Host, result: Any, value: Any, shapes: Any, locations: Any, weights: Any, **grads: Any) -> None:
    (_, cells, _, channels), (images, queries, heads, levels, points) = host.shape(value), host.shape(weights)
    rows, tile = images * queries * heads, (_BACKWARD if grads else _FORWARD).arguments(host, channels)
    programs = host.ceil_div(rows, tile["ROWS"]) * (1 if grads else host.ceil_div(channels, tile["CHANNELS"]))
    host.launch(
        detops_deform_attn, programs, writes=list(grads or ["result"]), value=value, shapes=host.contiguous(shapes),
        locations=host.contiguous(locations), weights=host.contiguous(weights), result=result,
        **(grads or dict.fromkeys(["value_grad", "locations_grad", "weights_grad"])),
        rows=rows, queries=queries, heads=heads, channels=channels, cells=cells, levels=levels, points=points,
        FP64=compute_dtype(result, value, locations, weights) == torch.float64, **tile,
    )  # fmt: skip


def ms_deform_attn(host: Host, value: Any, shapes: Any, locations: Any, weights: Any) -> Any:
    *_, heads, channels = host.shape(value)
    output = host.empty([*host.shape(weights)[:2], heads * channels], value.dtype)
    _launch(host, output, value, shapes, locations, weights)
    return output


def ms_deform_attn_backward(host: Host, grad: Any, value: Any, shapes: Any, locations: Any, weights: Any) -> Any:
    sums = host.zeros(host.shape(value), compute_dtype(grad, value, locations, weights))
    by_location, by_weight = (host.empty(host.shape(tensor), tensor.dtype) for tensor in (locations, weights))
    grads = {"value_grad": sums, "locations_grad": by_location, "weights_grad": by_weight}
    _launch(host, host.contiguous(grad), value, shapes, locations, weights, **grads)
    return host.cast(sums, value.dtype), by_location, by_weight
