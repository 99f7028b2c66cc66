"""RoIAlign of rotated boxes on a pyramid.

A step takes one sample of every bin, so no tensor is larger than the result. A small fixed sampling ratio is unrolled,
and any other is a loop.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._core.precision import compute_dtype
from .direction import direction
from .geometry import divide, read_rois
from .pixels import from_table, to_table
from .precision import as_result
from .tracing import while_loop

_MAX_UNROLLED_RATIO = 2


class _Bins(NamedTuple):
    """Each field broadcasts to [K, P, Q]. In a RoI's frame, a bin's samples are `first + i * step` for i < `count`."""

    first_down: Tensor
    step_down: Tensor
    count_down: Tensor
    first_across: Tensor
    step_across: Tensor
    count_across: Tensor
    x: Tensor
    y: Tensor
    cos: Tensor
    sin: Tensor
    height: Tensor
    width: Tensor
    start: Tensor  # The row of the map's first pixel in the table of pixels.
    share: Tensor


def roi_align_rotated(features: Sequence[Tensor], rois: Tensor, levels: Tensor, *rest: Any) -> Tensor:
    scales, *bins, ratio, aligned = rest
    table = to_table(features, compute_dtype(*features, rois))
    sizes, images = [maps.shape[2:] for maps in features], features[0].shape[0]
    finite, placed = _place(rois, levels, scales, images, sizes, bins, ratio, aligned, table.dtype)

    def add(output: Tensor, table: Tensor, pixel: Tensor, weight: Tensor) -> Tensor:
        return output + table[torch.where(pixel < 0, table.shape[0] - 1, pixel)] * weight

    output = _over_samples(add, table.new_zeros(rois.shape[0], *bins, table.shape[1]), table, placed, ratio)
    return as_result(torch.where(finite[:, None, None, None], output, torch.nan).permute(0, 3, 1, 2), features[0].dtype)


def roi_align_rotated_backward(grad: Tensor, rois: Tensor, levels: Tensor, *rest: Any) -> list[Tensor]:
    scales, images, heights, widths, ratio, aligned = rest
    by_bin, sizes = (
        as_result(grad.permute(0, 2, 3, 1), compute_dtype(grad, rois)),
        list(zip(heights, widths, strict=True)),
    )
    _, placed = _place(rois, levels, scales, images, sizes, grad.shape[2:], ratio, aligned, by_bin.dtype)

    def add(table: Tensor, by_bin: Tensor, pixel: Tensor, weight: Tensor) -> Tensor:
        rows = torch.where(pixel < 0, table.shape[0] - 1, pixel)
        return table.index_add(0, rows.flatten(), (by_bin * weight).flatten(0, 2))

    table = by_bin.new_zeros(sum(images * height * width for height, width in sizes) + 1, grad.shape[1])
    table = _over_samples(add, table, by_bin, placed, ratio)
    return [as_result(level, grad.dtype) for level in from_table(table, images, sizes)]


def _place(
    rois: Tensor, levels: Tensor, scales: Sequence[float], images: int, sizes: Any, *options: Any
) -> tuple[Tensor, _Bins]:
    """Which RoIs are finite, and their bins. A RoI that is not, or is on no level, has a map of no pixels."""
    bins, ratio, aligned, dtype = options
    image = read_rois("roi_align_rotated", rois, images, dtype).image
    rois = rois.detach().to(dtype)
    scale, start, height, width, before = torch.ones_like(rois[:, 0]), *[torch.zeros_like(image)] * 3, 0
    for level, (factor, (rows, columns)) in enumerate(zip(scales, sizes, strict=True)):
        here = levels == level
        scale = torch.where(here, scale.new_full((), factor), scale)
        start, height, width = (
            start + here * (before + image * rows * columns),
            height + here * rows,
            width + here * columns,
        )
        before += images * rows * columns
    boxes = torch.cat([rois[:, 1:5] * scale[:, None], rois[:, 5:]], 1)
    finite = boxes.isfinite().all(1)
    x, y, across, down, degrees = torch.where(finite[:, None], boxes, 0)[:, :, None, None].unbind(1)
    height, width = ((side * finite).to(dtype)[:, None, None] for side in (height, width))
    x, y, (cos, sin) = x - 0.5 * aligned, y - 0.5 * aligned, direction(degrees)
    dx, dy, reach = (width - 1) / 2 - x, (height - 1) / 2 - y, (height + width) / 2 + 2

    def axis(side: Tensor, count: int, shape: tuple[int, ...], middle: Tensor) -> tuple[list[Tensor], Tensor]:
        side = side if aligned else side.clamp(min=1)
        length = divide(side, count)
        samples = torch.full_like(length, ratio) if ratio > 0 else length.ceil().clamp(min=0)
        step = torch.where(samples > 0, length / samples, 1)
        first = torch.arange(count, device=side.device).to(dtype).view(shape) * length + (step - side) / 2
        if ratio > 0:
            return [first, step, samples.clone()], samples
        # Adaptive samples are over half a pixel apart, so however long a bin is, few of them can touch the map.
        skipped = ((middle - reach - first) / step).floor().clamp(min=0)
        taken = torch.minimum(((middle + reach - first) / step).ceil() + 1, samples) - skipped
        return [first + skipped * step, step, torch.minimum(taken.nan_to_num(0), 4 * reach + 4)], samples

    rows, samples_down = axis(down, bins[0], (-1, 1), dx * sin + dy * cos)
    columns, samples_across = axis(across, bins[1], (-1,), dx * cos - dy * sin)
    share = 1 / (samples_down * samples_across).clamp(min=1)
    return finite, _Bins(*[*rows, *columns, x, y, cos, sin, height, width, start[:, None, None].clone(), share])


def _pixels(bins: _Bins, i: Any, j: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The four pixels of sample (i, j) of each bin, with their weights. One that has no weight is -1."""
    v, u = bins.first_down + i * bins.step_down, bins.first_across + j * bins.step_across
    y, x = v * bins.cos - u * bins.sin + bins.y, v * bins.sin + u * bins.cos + bins.x
    used, taps = (bins.count_down > i) & (bins.count_across > j), []
    for position, size in (y, bins.height), (x, bins.width):
        on_map = (position >= -1) & (position <= size) & (size > 0)
        position = torch.minimum(torch.where(on_map, position, 0), size - 1).clamp(min=0)
        used, low = used & on_map, position.floor()
        taps.append([(low.long(), 1 - (position - low)), (low.long() + 1, position - low)])
    for (row, down), (column, across) in product(*taps):
        weight = torch.where(used, down * across * bins.share, 0)
        yield torch.where(weight > 0, bins.start + row * bins.width.long() + column, -1), weight[..., None]


def _over_samples(add: Callable[..., Tensor], total: Tensor, source: Tensor, bins: _Bins, ratio: int) -> Tensor:
    """Applies ``add(total, source, pixel, weight)`` for each pixel of each sample."""

    def take(total: Tensor, source: Tensor, bins: _Bins, i: Any, j: Any) -> Tensor:
        for pixel, weight in _pixels(bins, i, j):
            total = add(total, source, pixel, weight)
        return total

    def unfinished(_: Tensor, index: Tensor, rows: Tensor, columns: Tensor, *__: Tensor) -> Tensor:
        return index < rows * columns

    def step(total: Tensor, index: Tensor, _: Tensor, columns: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        return take(total, rest[0], _Bins(*rest[1:]), index // columns, index % columns), index + 1

    if 0 < ratio <= _MAX_UNROLLED_RATIO or statically_known_true(bins.x.shape[0] == 0):
        for i, j in product(range(max(ratio, 1)), repeat=2):
            total = take(total, source, bins, i, j)
        return total
    counts = (torch.cat([count.flatten(), count.new_zeros(1)]) for count in (bins.count_down, bins.count_across))
    rows, columns = (count.amax(0).long() for count in counts)
    return while_loop(unfinished, step, (total, torch.zeros_like(rows)), (rows, columns, source, *bins))[0]
