"""Position-sensitive RoIAlign: each bin is sampled from channels of its own."""

from typing import Any

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from . import separable
from .geometry import aligned_bins, bilinear_taps, read_rois
from .precision import as_result


def ps_roi_align(input: Tensor, rois: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(input, rois)
    rows, columns, undefined = _weights(rois, dtype, options, input.shape)
    output = separable.pool_by_position(input.to(dtype), rows, columns)
    output = torch.where(undefined[:, None, None, None], torch.nan, output)
    return as_result(output, input.dtype), separable.channel_mapping(output)


def ps_roi_align_backward(grad: Tensor, rois: Tensor, channel_mapping: Tensor, *rest: Any) -> Tensor:
    dtype, (batch_size, _, height, _) = compute_dtype(grad, rois), rest[-4:]
    rows, columns, _ = _weights(rois, dtype, rest[:-4], rest[-4:])
    return as_result(separable.spread_by_position(grad.to(dtype), rows, columns, batch_size, height), grad.dtype)


def _weights(rois: Tensor, dtype: torch.dtype, options: Any, map_shape: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The two weight matrices, and the RoIs whose result is NaN."""
    (scale, pooled_height, pooled_width, sampling_ratio), (batch_size, _, height, width) = options, map_shape
    checked = read_rois("ps_roi_align", rois, batch_size, dtype)
    top, bin_height = aligned_bins(checked.y, scale, pooled_height, aligned=True)
    left, bin_width = aligned_bins(checked.x, scale, pooled_width, aligned=True)
    y = bilinear_taps(top, bin_height, pooled_height, height, sampling_ratio)
    x = bilinear_taps(left, bin_width, pooled_width, width, sampling_ratio)
    undefined = ~checked.finite
    if sampling_ratio <= 0:
        # The reference divides by the number of samples even when that is zero.
        undefined = undefined | (bin_height.ceil() == 0) | (bin_width.ceil() == 0)
    return *separable.weight_matrices(checked, y, x, batch_size, height, width), undefined
