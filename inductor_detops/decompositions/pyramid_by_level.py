"""Multi-level RoIAlign as one of torchvision's a level, for a GPU that does not run our kernel.

Each level gets every RoI, with those of other levels moved off its map, where torchvision's kernel reads and adds
nothing. So no size depends on data and the host never waits, as it would in the op's eager kernel.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.precision import compute_dtype


def _is_valid(rois: Tensor, images: int) -> Tensor:
    return rois.isfinite().all(1) & (rois[:, 0] > -1) & (rois[:, 0] < images)


def _only(chosen: Tensor, rois: Tensor, scale: float) -> Tensor:
    is_corner = torch.arange(5, device=rois.device) > 0
    return torch.where(chosen[:, None], rois, is_corner * (-16 / (scale or 1.0)))


def forward(features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *options: Any) -> Tensor:
    dtype = compute_dtype(features[0], rois)
    rois, valid = rois.to(dtype), _is_valid(rois, features[0].shape[0])
    output = torch.where(valid, 0.0, torch.nan)[:, None, None, None]
    for level, (maps, scale) in enumerate(zip(features, scales, strict=True)):
        here = valid & (levels == level)
        pooled = torch.ops.torchvision.roi_align.default(maps.to(dtype), _only(here, rois, scale), scale, *options)
        output = torch.where(here[:, None, None, None], pooled, output)
    return output.to(features[0].dtype)


def backward(grad: Tensor, rois: Tensor, levels: Tensor, scales: list[float], images: int, *rest: Any) -> list[Tensor]:
    heights, widths, *options = rest
    dtype, (_, channels, *bins) = compute_dtype(grad, rois), grad.shape
    wide, rois, valid = grad.to(dtype), rois.to(dtype), _is_valid(rois, images)
    return [
        torch.ops.torchvision._roi_align_backward.default(
            wide, _only(valid & (levels == level), rois, scale), scale, *bins, images, channels, *extent, *options
        ).to(grad.dtype)
        for level, (scale, *extent) in enumerate(zip(scales, heights, widths, strict=True))
    ]
