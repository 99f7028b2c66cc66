"""Ops of torchvision's that need only a right fake kernel to stay inside one graph."""

import torch
from torch import Tensor

from .checks import check_dtype, check_same_device, check_shape
from .definition import OpDefinition
from .nms import check_boxes, fake_keep


def _check_rotated(boxes1: Tensor, boxes2: Tensor) -> None:
    check_shape("box_iou_rotated", "boxes1", boxes1, ("N", 5))
    check_shape("box_iou_rotated", "boxes2", boxes2, ("M", 5))
    check_same_device("box_iou_rotated", boxes1=boxes1, boxes2=boxes2)


def _check_qroi_align(input: Tensor, rois: Tensor, *_: object) -> None:
    check_shape("qroi_align", "input", input, (1, "C", "H", "W"), ": the quantised op takes one image")
    check_shape("qroi_align", "rois", rois, ("K", 5))
    check_dtype("qroi_align", "rois", rois, input.dtype)


OPS = (
    OpDefinition(
        name="torchvision::box_iou_rotated",
        check=_check_rotated,
        boxes=("boxes1", "boxes2"),
        fake=lambda boxes1, boxes2: boxes1.new_empty(boxes1.shape[0], boxes2.shape[0], dtype=torch.float32),
    ),
    OpDefinition(
        name="torchvision::qnms", check=lambda boxes, scores, _: check_boxes("qnms", boxes, scores), fake=fake_keep
    ),
    OpDefinition(
        name="torchvision::qroi_align",
        check=_check_qroi_align,
        fake=lambda input, rois, *options: input.new_empty(rois.shape[0], input.shape[1], *options[5:7]),
    ),
)
