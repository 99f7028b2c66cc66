"""RoIAlign on a feature pyramid as one op: ``levels`` names each RoI's map, and one that names none gives zeros."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..decompositions import pyramid_by_level
from . import pyramids
from .definition import OpDefinition

_OP, _FILE = "multiscale_roi_align", "roi_align"


def _eager(features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *options: Any) -> Tensor:
    output = pyramids.fake(features, rois, levels, scales, *options).zero_()
    for level, (feature_map, scale) in enumerate(zip(features, scales, strict=True)):
        (rows,) = torch.where(levels == level)
        output[rows] = torch.ops.torchvision.roi_align(feature_map, rois[rows], scale, *options)
    return output


def _eager_backward(grad: Tensor, rois: Tensor, levels: Tensor, scales: list[float], *rest: Any) -> list[Tensor]:
    images, heights, widths, *options = rest

    def on_level(level: int) -> Tensor:
        (rows,) = torch.where(levels == level)
        sizes = (*grad.shape[2:], images, grad.shape[1], heights[level], widths[level])
        return torch.ops.torchvision._roi_align_backward(grad[rows], rois[rows], scales[level], *sizes, *options)

    return [on_level(level) for level in range(len(scales))]


_define = functools.partial(OpDefinition, decomposition=_FILE, cpp=_FILE, triton=_FILE)
_forward, _backward = pyramids.shared_fields(_OP, rotated=False)
OPS = (
    _define(
        name="detops::multiscale_roi_align",
        schema="(Tensor[] features, Tensor rois, Tensor levels, float[] scales, SymInt pooled_height, "
        "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor",
        onnx=_FILE,
        on_gpu=pyramid_by_level.forward,
        eager=_eager,
        built_on="torchvision::roi_align",
        **_forward,
    ),
    _define(
        name="detops::multiscale_roi_align_backward",
        schema="(Tensor grad, Tensor rois, Tensor levels, float[] scales, SymInt batch_size, SymInt[] heights, "
        "SymInt[] widths, int sampling_ratio, bool aligned) -> Tensor[]",
        on_gpu=pyramid_by_level.backward,
        eager=_eager_backward,
        built_on="torchvision::_roi_align_backward",
        **_backward,
    ),
)
