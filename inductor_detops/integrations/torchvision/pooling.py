"""RoI lists in fp32, and ``MultiScaleRoIAlign`` as one op instead of a search and a scatter for each level."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import poolers

from ..._compat.dynamo import guard_scalar
from ..._compat.shapes import typical_value
from ..._core.errors import InvalidBoxesError
from ..._core.precision import widen
from ...ops.checks import ROI_ADVICE
from .library import stand_in


@stand_in("torchvision.ops._utils:convert_boxes_to_roi_format")
def boxes_to_rois(original: Callable[..., Tensor], boxes: Sequence[Tensor]) -> Tensor:
    # The batch index takes the boxes' dtype, and bfloat16 counts only to 256.
    return original([widen(per_image) for per_image in boxes])


@stand_in("torchvision.ops._utils:check_roi_boxes_shape")
def check_roi_boxes_shape(original: Callable[..., None], boxes: Any) -> None:
    if not isinstance(boxes, Tensor):
        original(boxes)
    elif boxes.size(1) != 5:
        # Dynamo leaves this call to eager, whose own error the user gets. Export and `fullgraph` show this one.
        raise InvalidBoxesError(f"rois has shape [{len(boxes)},{boxes.size(1)}], but [K,5] was expected{ROI_ADVICE}.")


@torch.compiler.assume_constant_result
def _settle_scales(pooler: Any, map_heights: list[int], image_height: int) -> None:
    """The pooler infers its scales on its first call and keeps them. This does so for real, while tracing.

    Were it done by the graph, or not at all, the module would change after the first call and be compiled again.
    """
    if pooler.scales is None or pooler.map_levels is None:
        levels = [-round(math.log2(height / image_height)) for height in map_heights]
        pooler.scales = [2.0**-level for level in levels]
        pooler.map_levels = poolers.LevelMapper(levels[0], levels[-1], pooler.canonical_scale, pooler.canonical_level)


@stand_in(
    "torchvision.ops.poolers:MultiScaleRoIAlign.forward",
    "cda4a0f68ec5",
    helpers=("_filter_input", "_setup_scales", "_infer_scale", "_convert_to_roi_format", "_multiscale_roi_align"),
)
def multiscale_forward(
    original: Callable[..., Tensor], self: Any, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: Any
) -> Tensor:
    if not image_shapes or isinstance(image_shapes[0][0], Tensor):
        return original(self, x, boxes, image_shapes)
    maps = [tensor for name, tensor in x.items() if name in self.featmap_names]
    image_height = max([typical_value(shape[0]) for shape in image_shapes])
    _settle_scales(self, [typical_value(tensor.shape[-2]) for tensor in maps], image_height)
    scales = [guard_scalar(scale) for scale in self.scales]

    boxes = [widen(per_image) for per_image in boxes]
    rois = torch.cat([torch.nn.functional.pad(per_image, (1, 0), value=i) for i, per_image in enumerate(boxes)])
    options = (*self.output_size, self.sampling_ratio, False)
    if len(maps) == 1:
        return torch.ops.torchvision.roi_align(maps[0], rois, scales[0], *options)
    maps = [tensor.to(maps[0].dtype) for tensor in maps]
    return torch.ops.detops.multiscale_roi_align(maps, rois, self.map_levels(boxes), scales, *options)
