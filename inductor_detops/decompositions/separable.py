"""Pooling by one weight matrix along each axis, and its transpose, for bins that span any number of pixels.

``rows`` is [K, P, N * H], over the rows of all images, and ``columns`` is [K, Q, W]. The products go one row of bins at
a time, so the largest temporary is one map row for each RoI. Time depends on the map's size, not on the RoIs' sizes.
"""

from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor

from .geometry import Rois, Taps
from .precision import matmul


def weight_matrices(rois: Rois, y: Taps, x: Taps, batch_size: int, height: int, width: int) -> tuple[Tensor, Tensor]:
    """``rows`` and ``columns``. A RoI that is not finite has no weight."""
    y = Taps(y.pixel + rois.image[:, None, None] * height, y.weight).only(rois.finite)
    return _as_matrix(y, batch_size * height), _as_matrix(x, width)


def _as_matrix(taps: Taps, size: int) -> Tensor:
    count, bins, _ = taps.pixel.shape
    # The spare column keeps index 0 legal on an empty map.
    return taps.weight.new_zeros(count, bins, size + 1).scatter_add(2, taps.pixel, taps.weight)[:, :, :-1]


def _confining_non_finite(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a NaN or infinite value spoil only the results that weigh it. Times a zero weight it would spoil them all."""

    @wraps(linear)
    def confined(values: Tensor, *args: object) -> Tensor:
        finite = values.isfinite()
        spoiled = linear((~finite).to(values.dtype), *args) > 0
        return torch.where(spoiled, torch.nan, linear(torch.where(finite, values, 0), *args))

    return confined


@_confining_non_finite
def pool(features: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[N, C, H, W] to [K, C, P, Q]."""
    batch_size, channels, height, width = features.shape
    table = features.permute(0, 2, 3, 1).reshape(batch_size * height, width * channels)
    pooled = [matmul(columns, matmul(row, table).view(rows.shape[0], width, channels)) for row in rows.unbind(1)]
    if not pooled:
        return features.new_zeros(rows.shape[0], channels, 0, columns.shape[1])
    return torch.stack(pooled, 1).permute(0, 3, 1, 2)


@_confining_non_finite
def spread(grad: Tensor, rows: Tensor, columns: Tensor, batch_size: int, height: int) -> Tensor:
    """The transpose of ``pool``."""
    count, channels, width = grad.shape[0], grad.shape[1], columns.shape[2]
    table = grad.new_zeros(batch_size * height, width * channels)
    for p, row in enumerate(rows.unbind(1)):
        lines = matmul(columns.transpose(1, 2), grad[:, :, p].transpose(1, 2))
        table = table + matmul(row.t(), lines.reshape(count, width * channels))
    return table.view(batch_size, height, width, channels).permute(0, 3, 1, 2)


@_confining_non_finite
def pool_by_position(features: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[N, C * P * Q, H, W] to [K, C, P, Q]: each bin reads channels of its own."""
    batch_size, all_channels, height, width = features.shape
    count, bins_y, bins_x = rows.shape[0], rows.shape[1], columns.shape[1]
    channels = all_channels // (bins_y * bins_x)
    features = features.reshape(batch_size, channels, bins_y, bins_x, height, width)
    pooled = []
    for p, row in enumerate(rows.unbind(1)):
        table = features[:, :, p].permute(0, 3, 1, 2, 4).reshape(batch_size * height, channels * bins_x * width)
        pooled.append((matmul(row, table).view(count, channels, bins_x, width) * columns[:, None]).sum(3))
    return torch.stack(pooled, 2)


@_confining_non_finite
def spread_by_position(grad: Tensor, rows: Tensor, columns: Tensor, batch_size: int, height: int) -> Tensor:
    """The transpose of ``pool_by_position``."""
    count, channels, bins_y, bins_x = grad.shape
    width = columns.shape[2]
    maps = []
    for p, row in enumerate(rows.unbind(1)):
        lines = (grad[:, :, p, :, None] * columns[:, None]).reshape(count, channels * bins_x * width)
        maps.append(matmul(row.t(), lines).view(batch_size, height, channels, bins_x, width).permute(0, 2, 3, 1, 4))
    return torch.stack(maps, 2).reshape(batch_size, channels * bins_y * bins_x, height, width)


def channel_mapping(output: Tensor) -> Tensor:
    """The input channel behind each element of a result of ``pool_by_position``."""
    _, channels, bins_y, bins_x = output.shape
    channel = torch.arange(channels * bins_y * bins_x, dtype=torch.int32, device=output.device)
    return channel.view(channels, bins_y, bins_x).expand(output.shape).clone(memory_format=torch.contiguous_format)
