"""Where a GPU does not run our multi-level RoIAlign, writes it as one of torchvision's a level.

Each level gets every RoI, with those of other levels moved off its map, where torchvision's kernel reads and adds
nothing. So no size depends on data and the host never waits, as it would in the op's eager kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from .._compat.triton import replace_by_tracing
from ..gpu import GPU_TYPES
from ..lowerings import own_kernel
from ..precision import compute_dtype
from ..settings import Settings
from .nodes import op_calls, value_of


def expand_pyramid(module: GraphModule, settings: Settings) -> None:
    for call in op_calls(module):
        if call.name in EXPANSIONS:
            device = value_of(call.arguments["rois"]).device
            if device.type in GPU_TYPES and not own_kernel(call.name, device, settings):
                call.set_argument("rois", call.tensors("rois"))  # This also makes every argument positional.
                replace_by_tracing(call.node, EXPANSIONS[call.name])


def _is_valid(rois: Tensor, images: int) -> Tensor:
    return rois.isfinite().all(1) & (rois[:, 0] > -1) & (rois[:, 0] < images)


def _only(chosen: Tensor, rois: Tensor, scale: float) -> Tensor:
    is_corner = torch.arange(5, device=rois.device) > 0
    return torch.where(chosen[:, None], rois, is_corner * (-16 / (scale or 1.0)))


def _forward(features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *options: Any) -> Tensor:
    dtype = compute_dtype([features[0].dtype, rois.dtype])
    rois, valid = rois.to(dtype), _is_valid(rois, features[0].shape[0])
    output = torch.where(valid, 0.0, torch.nan)[:, None, None, None]
    for level, (maps, scale) in enumerate(zip(features, scales, strict=True)):
        here = valid & (levels == level)
        pooled = torch.ops.torchvision.roi_align.default(maps.to(dtype), _only(here, rois, scale), scale, *options)
        output = torch.where(here[:, None, None, None], pooled, output)
    return output.to(features[0].dtype)


def _backward(grad: Tensor, rois: Tensor, levels: Tensor, scales: list[float], images: int, *rest: Any) -> list[Tensor]:
    heights, widths, *options = rest
    dtype, (_, channels, *bins) = compute_dtype([grad.dtype, rois.dtype]), grad.shape
    wide, rois, valid = grad.to(dtype), rois.to(dtype), _is_valid(rois, images)
    return [
        torch.ops.torchvision._roi_align_backward.default(
            wide, _only(valid & (levels == level), rois, scale), scale, *bins, images, channels, *extent, *options
        ).to(grad.dtype)
        for level, (scale, *extent) in enumerate(zip(scales, heights, widths, strict=True))
    ]


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "detops::multiscale_roi_align": _forward,
    "detops::multiscale_roi_align_backward": _backward,
}
