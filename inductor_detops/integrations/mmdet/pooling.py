"""``SingleRoIExtractor`` as one op, with RoIs that stay in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat.dynamo import guard_scalar
from ..._core.precision import widen
from ..integration import register_integration
from ..mmcv.ops import ROI_ALIGN
from ..patches import has_hooks, is_overridden

MMDET = register_integration("mmdet", versions="3.3.0")


def _options(layer: Any) -> tuple[Any, ...] | None:
    from mmcv.ops.roi_align import RoIAlign

    is_plain = type(layer) is RoIAlign and not has_hooks(layer) and not is_overridden(layer, RoIAlign, "forward")
    return (*layer.output_size, layer.sampling_ratio, layer.aligned) if is_plain and layer.pool_mode == "avg" else None


@MMDET.stand_in(
    "mmdet.models.roi_heads.roi_extractors.single_level_roi_extractor:SingleRoIExtractor.forward",
    "9eb71f773cf6",
    helpers=ROI_ALIGN,
    keeps=("self.map_roi_levels", "self.roi_rescale", "ext_module"),
)
def pool_pyramid(original: Callable[..., Tensor], self: Any, maps: Any, rois: Tensor, growth: float | None) -> Tensor:
    layers = list(self.roi_layers)[: len(maps)]
    options = [_options(layer) for layer in layers]
    if growth is not None or options[0] is None or options != options[:1] * len(maps):
        return original(self, maps, rois, growth)
    rois, scales = rois.to(widen(maps[0]).dtype), [guard_scalar(layer.spatial_scale) for layer in layers]
    levels = self.map_roi_levels(rois, len(maps)) if len(maps) > 1 else rois.new_zeros(rois.shape[0]).long()
    return torch.ops.detops.multiscale_roi_align([x.to(maps[0].dtype) for x in maps], rois, levels, scales, *options[0])
