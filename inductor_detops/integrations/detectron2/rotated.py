"""detectron2's ops for rotated boxes as ours, and ``RotatedBoxes`` on a number of rows that depends on data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..._compat.dynamo import guard_scalar
from ..inclusive import just_below
from .library import stand_in

_NMS, _BOXES = "detectron2.layers.nms", "detectron2.structures.rotated_boxes:RotatedBoxes"
_LAYER = "detectron2.layers.roi_align_rotated"
ALIGN = f"{_LAYER}:ROIAlignRotated.forward", f"{_LAYER}:_ROIAlignRotated.forward"


@stand_in(f"{_NMS}:nms_rotated", "41f876f519dd")
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, classes: Tensor | None = None) -> Tensor:
    """Only detectron2's CPU kernel suppresses at the threshold itself."""
    return ops.nms_rotated(boxes, scores, just_below(iou_threshold) if boxes.is_cpu else iou_threshold, classes)


@stand_in(f"{_NMS}:batched_nms_rotated", "12effa0ff12f", helpers=("nms_rotated",))
def batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    return nms(boxes.float(), scores, iou_threshold, classes)


@stand_in("detectron2.layers.rotated_boxes:pairwise_iou_rotated", "1373a53d84ee")
def pairwise_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return ops.box_iou_rotated(boxes1.detach().float(), boxes2.detach().float())


@stand_in(ALIGN[0], "bf0e6e50f334", helpers=ALIGN[1:])
def roi_align(self: Any, input: Tensor, rois: Tensor) -> Tensor:
    scale: Any = guard_scalar(self.spatial_scale)
    return ops.roi_align_rotated(input, rois, self.output_size, scale, self.sampling_ratio)


@stand_in(f"{_BOXES}.__init__", "dffe04e9940b")
def init(original: Callable[..., None], self: Any, tensor: Any) -> None:
    if isinstance(tensor, Tensor) and tensor.dim() == 2 and tensor.shape[1] == 5:
        self.tensor = tensor.float()
    else:
        original(self, tensor)


@stand_in(f"{_BOXES}.clip", "9ff9def53e2f", keeps=("self.normalize_angles",))
def clip(self: Any, box_size: Any, most_degrees: float) -> None:
    """Only a box that is nearly upright is clipped."""
    self.normalize_angles()
    columns, is_upright = list(self.tensor.unbind(1)), self.tensor[:, 4].abs() <= most_degrees
    for axis, limit in enumerate(box_size[::-1]):
        centre, side = columns[axis], columns[axis + 2]
        low, high = [end.clamp(min=0).clamp(max=limit) for end in (centre - side / 2, centre + side / 2)]
        columns[axis] = torch.where(is_upright, (low + high) / 2, centre)
        columns[axis + 2] = torch.where(is_upright, torch.minimum(side, high - low), side)
    self.tensor = torch.stack(columns, 1)
