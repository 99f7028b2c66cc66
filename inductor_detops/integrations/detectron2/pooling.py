"""``ROIPooler`` as one op instead of a search and a scatter for each level, with RoIs that stay in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair

from ..._compat.dynamo import guard_scalar
from ..._core.precision import widen
from ..patches import has_hooks, is_overridden
from . import rotated
from .library import MODELING, stand_in

_ALIGN = "detectron2.layers.roi_align:ROIAlign.forward"


@stand_in(_ALIGN, "c7c06b9c67ed", keeps=("roi_align",))
def roi_align(original: Callable[..., Tensor], self: Any, input: Tensor, rois: Tensor) -> Tensor:
    from detectron2.layers.roi_align import roi_align

    if input.is_quantized or input.dtype == rois.dtype or rois.shape[1:] != (5,):
        return original(self, input, rois)
    rois = rois.to(widen(input).dtype)  # detectron2 rounds them to the features' dtype.
    return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)


@stand_in(
    f"{MODELING}.poolers:convert_boxes_to_pooler_format", "1a958066ddb2", helpers=("_convert_boxes_to_pooler_format",)
)
def as_rois(per_image: list[Any]) -> Tensor:
    return torch.cat([torch.nn.functional.pad(boxes.tensor, (1, 0), value=i) for i, boxes in enumerate(per_image)])


def _options(pooler: Any) -> tuple[Any, ...] | None:
    """Whether it is rotated, and the last arguments of our op."""
    from detectron2.layers import ROIAlign, ROIAlignRotated

    kind = type(pooler)
    if kind not in (ROIAlign, ROIAlignRotated) or has_hooks(pooler) or is_overridden(pooler, kind, "forward"):
        return None
    is_rotated = kind is ROIAlignRotated
    return (is_rotated, *_pair(pooler.output_size), pooler.sampling_ratio, is_rotated or pooler.aligned)


@stand_in(
    f"{MODELING}.poolers:ROIPooler.forward",
    "f20704675e24",
    helpers=(_ALIGN, *rotated.ALIGN),
    keeps=("assign_boxes_to_levels", "convert_boxes_to_pooler_format", "is_fx_tracing", "assert_fx_safe"),
)
def pool_pyramid(original: Callable[..., Tensor], self: Any, maps: Any, per_image: Any) -> Tensor:
    from detectron2.modeling import poolers as home

    options: list[Any] = [_options(pooler) for pooler in self.level_poolers]
    is_pyramid = isinstance(maps, list) and len(maps) == len(options) > 1 and not maps[0].is_quantized
    is_uniform = options[0] is not None and options == options[:1] * len(options)
    if not (is_pyramid and is_uniform and isinstance(per_image, list) and len(per_image) == maps[0].shape[0] > 0):
        return original(self, maps, per_image)
    rois = home.convert_boxes_to_pooler_format(per_image)
    canon = self.canonical_box_size, self.canonical_level
    levels = home.assign_boxes_to_levels(per_image, self.min_level, self.max_level, *canon)
    scales = [guard_scalar(pooler.spatial_scale) for pooler in self.level_poolers]
    rois = rois.double() if maps[0].dtype == torch.float64 else rois
    pool = torch.ops.detops.roi_align_rotated if options[0][0] else torch.ops.detops.multiscale_roi_align
    return pool([x.to(maps[0].dtype) for x in maps], rois, levels, scales, *options[0][1:])
