"""``batched_nms`` with no branch on the number of boxes, and ``RoIAlign`` as torchvision's op."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor

from ..._core.precision import widen
from ..integration import register_integration
from . import soft

MMCV = register_integration("mmcv", versions="2.1.0")
ROI_ALIGN = "mmcv.ops.roi_align:RoIAlign.forward", "mmcv.ops.roi_align:RoIAlignFunction.forward"
_NMS = ("nms", "NMSop.forward", "soft_nms", "SoftNMSop.forward")
_KNOWN_OPTIONS = ("type", "iou_threshold", "class_agnostic", "split_thr")
_SPLIT_FROM = 10_000


def is_plain_nms(options: Any) -> bool:
    if type(options) is not dict:
        return False
    is_soft = (
        options.get("type") == "soft_nms" and options.get("method") != "naive" and options.get("min_score", 0) >= 0
    )
    are_known = all([name in _KNOWN_OPTIONS or (is_soft and name in soft.DEFAULTS) for name in options])  # noqa: C419
    return are_known and (is_soft or options.get("type", "nms") == "nms")


@MMCV.stand_in("mmcv.ops.nms:batched_nms", "83c36be8a9ce", helpers=_NMS, keeps=("ext_module",))
def batched_nms(
    original: Callable[..., Any], boxes: Tensor, scores: Tensor, classes: Tensor, options: Any, agnostic: bool
) -> tuple[Tensor, Tensor]:
    if not (is_plain_nms(options) and boxes.shape[1] == 4):
        return original(boxes, scores, classes, options, agnostic)
    moved = widen(boxes)
    if not options.get("class_agnostic", agnostic):
        # mmcv keeps classes apart by moving their boxes. That rounds the corners, and its answer depends on it.
        extent = torch.cat([moved.flatten(), moved.new_full((1,), -torch.inf)]).amax()
        moved = moved + classes[:, None] * (extent + 1)
    # From some number of boxes on it takes each class by itself, even if told to ignore classes.
    is_split = classes.new_full((), boxes.shape[0]) >= options.get("split_thr", _SPLIT_FROM)
    if options.get("type") == "soft_nms":
        keep, decayed = soft.decay(moved, scores, classes * is_split, options)
        return torch.cat([boxes[keep], decayed[:, None].to(scores.dtype)], 1), keep
    keep = torchvision.ops.batched_nms(moved, scores.to(moved.dtype), classes * is_split, options["iou_threshold"])
    return torch.cat([boxes[keep], scores[keep, None]], 1), keep


@MMCV.stand_in(ROI_ALIGN[0], "5c9683010737", helpers=ROI_ALIGN[1:], keeps=("ext_module",))
def roi_align(original: Callable[..., Tensor], self: Any, maps: Tensor, rois: Tensor) -> Tensor:
    if self.pool_mode != "avg":
        return original(self, maps, rois)
    options = self.spatial_scale, *self.output_size, self.sampling_ratio, self.aligned
    return torch.ops.torchvision.roi_align(maps, rois, *options)
