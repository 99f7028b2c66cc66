"""Position-sensitive RoIPool: the mean over each bin of whole pixels, from channels of its own.

The backward is the transpose of the forward. torchvision's is not: at the border it clips the bins differently.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from . import separable
from .geometry import Rois, Taps, read_rois, whole_pixel_bins
from .precision import as_result


def ps_roi_pool(input: Tensor, rois: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(input, rois)
    checked = read_rois("ps_roi_pool", rois, input.shape[0], dtype)
    matrices = _weights(checked, options, input.shape)
    output = checked.nan_unless_finite(separable.pool_by_position(input.to(dtype), *matrices))
    return as_result(output, input.dtype), separable.channel_mapping(output)


def ps_roi_pool_backward(grad: Tensor, rois: Tensor, channel_mapping: Tensor, *rest: Any) -> Tensor:
    dtype, (batch_size, _, height, _) = compute_dtype(grad, rois), rest[-4:]
    matrices = _weights(read_rois("ps_roi_pool", rois, batch_size, dtype), rest[:-4], rest[-4:])
    return as_result(separable.spread_by_position(grad.to(dtype), *matrices, batch_size, height), grad.dtype)


def _weights(rois: Rois, options: Any, map_shape: Any) -> tuple[Tensor, Tensor]:
    (scale, pooled_height, pooled_width), (batch_size, _, height, width) = options, map_shape
    y = _mean_taps(rois.y, scale, pooled_height, height)
    x = _mean_taps(rois.x, scale, pooled_width, width)
    return separable.weight_matrices(rois, y, x, batch_size, height, width)


def _mean_taps(span: Tensor, scale: float, bins: int, size: int) -> Taps:
    # The reference clips the exclusive end to size - 1, so it never reads the last row or column.
    first, stop = (bound[..., None] for bound in whole_pixel_bins(span, scale, bins, size - 1, end_inclusive=False))
    pixel = torch.arange(size, device=span.device)
    inside = (pixel >= first) & (pixel < stop)
    return Taps(torch.where(inside, pixel, 0), torch.where(inside, 1 / (stop - first).to(span.dtype), 0))
