"""The ops of a quantised program, and the packing of their weights. ``ops/int8.py`` says what they mean."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .roi_align import multiscale_roi_align

PANEL, QUAD = 64, 4


def pack_weight(weight: Tensor) -> Tensor:
    runs = weight.permute(0, 2, 3, 1).flatten(2)
    runs = F.pad(runs, (0, -runs.shape[2] % QUAD, 0, 0, 0, -runs.shape[0] % PANEL))
    return runs.unflatten(2, (-1, QUAD)).unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1, 4).contiguous()


def _unpack_weight(packed: Tensor, filters: int, channels: int, width: int) -> Tensor:
    runs = packed.permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)[:filters, :, : width * channels]
    return runs.unflatten(2, (width, channels)).permute(0, 3, 1, 2)


def _channels_last(result: Tensor) -> Tensor:
    return result.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)


def int8_convolution(input: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, *rest: Any) -> Tensor:
    residual, residual_scale, window, stride, (down, across), dilation, pad_value, low, high, dtype = rest
    weight = _unpack_weight(weight, scale.shape[0], input.shape[1], window[1])
    padded = F.pad(input, (across, across, down, down), value=pad_value)
    sums = F.conv2d(padded.double(), weight.double(), None, stride, 0, dilation)  # fp64 holds every sum exactly.
    result = sums.float() * scale[:, None, None] + shift[:, None, None]
    if residual is not None:
        result = result + residual.float() * residual_scale
    result = result.clamp(low, high)
    return _channels_last(result.round().to(dtype) if dtype == torch.uint8 else result)


def int8_roi_align(features: list[Tensor], rois: Tensor, levels: Tensor | None, *rest: Any) -> Tensor:
    *options, factors, zero_points, zero_point = rest
    maps = [(q.float() - zero) * factor for q, zero, factor in zip(features, zero_points, factors, strict=True)]
    levels = rois.new_zeros(rois.shape[0], dtype=torch.int64) if levels is None else levels
    pooled = multiscale_roi_align(maps, rois, levels, *options).nan_to_num(0)
    return _channels_last((pooled + zero_point).clamp(0, 255).round().to(torch.uint8))
