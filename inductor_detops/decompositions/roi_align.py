"""RoIAlign from a pyramid of maps, of which ``roi_align`` is the case with one level.

With a small fixed sampling ratio a bin reads a few pixels, and they are gathered one tap at a time. Otherwise it may
read any number, and the weights become matrices. Neither way holds all samples at once.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from . import separable
from .geometry import Rois, Taps, aligned_bins, bilinear_taps, read_rois
from .pixels import from_table, to_table
from .precision import as_result

# The graph holds (2 * ratio) ** 2 gathers.
_MAX_GATHERED_RATIO = 2


class _Level(NamedTuple):
    height: int
    width: int
    y: Taps
    x: Taps


def roi_align(input: Tensor, rois: Tensor, spatial_scale: float, *options: Any) -> Tensor:
    return multiscale_roi_align([input], rois, None, [spatial_scale], *options)


def roi_align_backward(grad: Tensor, rois: Tensor, spatial_scale: float, *rest: Any) -> Tensor:
    _, _, batch_size, _, height, width, *options = rest
    return multiscale_roi_align_backward(grad, rois, None, [spatial_scale], batch_size, [height], [width], *options)[0]


def multiscale_roi_align(
    features: Sequence[Tensor], rois: Tensor, levels: Tensor | None, scales: Sequence[float], *options: Any
) -> Tensor:
    *bins, sampling_ratio, aligned = options
    dtype = compute_dtype(*features, rois)
    batch_size = features[0].shape[0]
    checked = read_rois("roi_align" if levels is None else "multiscale_roi_align", rois, batch_size, dtype)
    sizes = [(level.shape[2], level.shape[3]) for level in features]
    pyramid = _pyramid(checked, levels, scales, sizes, bins, sampling_ratio, aligned)

    output = rois.new_zeros((), dtype=dtype)
    if 0 < sampling_ratio <= _MAX_GATHERED_RATIO:
        table = to_table(features, dtype)
        for pixel, weight in _pixel_taps(checked, pyramid, batch_size):
            output = output + table[pixel] * weight
    else:
        for maps, (height, width, y, x) in zip(features, pyramid, strict=True):
            matrices = separable.weight_matrices(checked, y, x, batch_size, height, width)
            output = output + separable.pool(maps.to(dtype), *matrices).permute(0, 2, 3, 1)
    return as_result(checked.nan_unless_finite(output).permute(0, 3, 1, 2), features[0].dtype)


def multiscale_roi_align_backward(
    grad: Tensor, rois: Tensor, levels: Tensor | None, scales: Sequence[float], *rest: Any
) -> list[Tensor]:
    batch_size, heights, widths, sampling_ratio, aligned = rest
    sizes = list(zip(heights, widths, strict=True))
    dtype = compute_dtype(grad, rois)
    checked = read_rois("roi_align" if levels is None else "multiscale_roi_align", rois, batch_size, dtype)
    pyramid = _pyramid(checked, levels, scales, sizes, grad.shape[2:], sampling_ratio, aligned)

    if 0 < sampling_ratio <= _MAX_GATHERED_RATIO:
        by_bin = as_result(grad.permute(0, 2, 3, 1), dtype)
        table = by_bin.new_zeros(sum(batch_size * height * width for height, width in sizes) + 1, grad.shape[1])
        for pixel, weight in _pixel_taps(checked, pyramid, batch_size):
            table = table.index_add(0, pixel.flatten(), (by_bin * weight).flatten(0, 2))
        grads = from_table(table, batch_size, sizes)
    else:
        grads = []
        for height, width, y, x in pyramid:
            matrices = separable.weight_matrices(checked, y, x, batch_size, height, width)
            grads.append(separable.spread(grad.to(dtype), *matrices, batch_size, height))
    return [as_result(level, grad.dtype) for level in grads]


def _pyramid(rois: Rois, levels: Tensor | None, scales: Sequence[float], sizes: Any, *options: Any) -> list[_Level]:
    """The taps of all RoIs on each level. A RoI has some on its own level only."""
    bins, sampling_ratio, aligned = options
    pyramid = []
    for level, (scale, size) in enumerate(zip(scales, sizes, strict=True)):
        here = rois.finite if levels is None else rois.finite & (levels == level)
        y, x = (
            bilinear_taps(*aligned_bins(span, scale, count, aligned), count, pixels, sampling_ratio).only(here)
            for span, count, pixels in zip((rois.y, rois.x), bins, size, strict=True)
        )
        pyramid.append(_Level(size[0], size[1], y, x))
    return pyramid


def _pixel_taps(rois: Rois, pyramid: Sequence[_Level], batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each pair of a row tap and a column tap: its row [K, P, Q] in the table of pixels, and its weight."""
    spare = 0
    row_starts = []
    for height, width, y, _ in pyramid:
        row_start = spare + (rois.image[:, None, None] * height + y.pixel) * width
        row_starts.append(Taps(torch.where(y.weight > 0, row_start, 0), y.weight))
        spare += batch_size * height * width
    y, x = _merge(row_starts), _merge([level.x for level in pyramid])
    for i, j in product(range(y.pixel.shape[2]), range(x.pixel.shape[2])):
        weight = y.weight[:, :, None, i] * x.weight[:, None, :, j]
        pixel = y.pixel[:, :, None, i] + x.pixel[:, None, :, j]
        yield torch.where(weight > 0, pixel, spare).clamp(max=spare), weight[..., None]


def _merge(levels: Sequence[Taps]) -> Taps:
    """The taps of each RoI from its own level: on the others they are all zero."""
    index, weight = levels[0]
    for level in levels[1:]:
        index, weight = index + level.pixel, weight + level.weight
    return Taps(index, weight)
