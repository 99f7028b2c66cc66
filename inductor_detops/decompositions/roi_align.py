"""RoIAlign from a pyramid of maps, of which ``roi_align`` is the case with one level.

With a small fixed sampling ratio a bin reads a few pixels, and they are gathered one tap at a time. Otherwise it may
read any number, and the weights become matrices. Neither way holds all samples at once.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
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
    geometry = checked, levels, scales, sizes, bins, sampling_ratio, aligned

    output = rois.new_zeros((), dtype=dtype)
    if 0 < sampling_ratio <= _MAX_GATHERED_RATIO:
        table = to_table(features, dtype)
        for pixel, weight in _pixel_taps(batch_size, *geometry):
            output = output + table[pixel] * weight
    else:
        for maps, (height, width, y, x) in zip(features, _pyramid(*geometry), strict=True):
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
    geometry = checked, levels, scales, sizes, grad.shape[2:], sampling_ratio, aligned

    if 0 < sampling_ratio <= _MAX_GATHERED_RATIO:
        by_bin = as_result(grad.permute(0, 2, 3, 1), dtype)
        table = by_bin.new_zeros(sum(batch_size * height * width for height, width in sizes) + 1, grad.shape[1])
        for pixel, weight in _pixel_taps(batch_size, *geometry):
            table = table.index_add(0, pixel.flatten(), (by_bin * weight).flatten(0, 2))
        grads = from_table(table, batch_size, sizes)
    else:
        grads = []
        for height, width, y, x in _pyramid(*geometry):
            matrices = separable.weight_matrices(checked, y, x, batch_size, height, width)
            grads.append(separable.spread(grad.to(dtype), *matrices, batch_size, height))
    return [as_result(level, grad.dtype) for level in grads]


def _pyramid(rois: Rois, levels: Tensor | None, scales: Sequence[float], sizes: Any, *options: Any) -> list[_Level]:
    """The taps of all RoIs on each level. A RoI has some on its own level only."""
    pyramid = []
    for level, (scale, size) in enumerate(zip(scales, sizes, strict=True)):
        here = rois.finite if levels is None else rois.finite & (levels == level)
        y, x = (taps.only(here) for taps in _taps(rois, scale, size, *options))
        pyramid.append(_Level(size[0], size[1], y, x))
    return pyramid


def _taps(rois: Rois, scale: Any, size: Any, bins: Sequence[int], sampling_ratio: int, aligned: bool) -> list[Taps]:
    return [
        bilinear_taps(*aligned_bins(span, scale, count, aligned), count, pixels, sampling_ratio)
        for span, count, pixels in zip((rois.y, rois.x), bins, size, strict=True)
    ]


def _pixel_taps(
    batch_size: int, rois: Rois, levels: Tensor | None, scales: Sequence[float], sizes: Any, *options: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each pair of a row tap and a column tap: its row [K, P, Q] in the table of pixels, and its weight.

    Each RoI looks up its level's scale and size, so that the graph holds the geometry once, and loads faster.
    """
    level = torch.zeros_like(rois.image) if levels is None else levels.long()
    here = rois.finite & (level >= 0) & (level < len(sizes))
    level = torch.where(here, level, 0)

    def of_level(values: Sequence[Any], like: Tensor) -> Tensor:
        return torch.stack([like.new_full((), value) for value in values])[level][:, None, None]

    *starts, spare = accumulate((batch_size * height * width for height, width in sizes), initial=0)
    start, height, width = (of_level(values, level) for values in (starts, *zip(*sizes, strict=True)))
    y, x = _taps(rois, of_level(scales, rois.y)[:, 0], (height.to(rois.y.dtype), width.to(rois.y.dtype)), *options)
    y = Taps(start + (rois.image[:, None, None] * height + y.pixel) * width, y.weight).only(here)
    rows, row_weights = (part.permute(2, 0, 1)[:, None, :, :, None] for part in y)
    columns, column_weights = (part.permute(2, 0, 1)[:, :, None] for part in x)
    weights = (row_weights * column_weights).flatten(0, 1)
    pixels = torch.where(weights > 0, (rows + columns).flatten(0, 1), spare).clamp(max=spare)
    weights = weights[..., None]
    return ((pixels[tap], weights[tap]) for tap in range(pixels.shape[0]))
