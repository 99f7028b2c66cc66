"""Greedy non-maximum suppression of ranked rotated boxes, by the loop in ``nms``."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._core.precision import compute_dtype
from .nms import exact_threshold, greedy, labels, same_class
from .rotated_iou import Rotated, iou, read_rotated


def nms_rotated_mask(boxes: Tensor, classes: Tensor | None, iou_threshold: float) -> Tensor:
    alive = boxes.new_ones(boxes.shape[0], dtype=torch.bool)
    if statically_known_true(boxes.shape[0] == 0):
        return alive
    fields = [field.clone() for field in read_rotated(boxes.detach(), compute_dtype(boxes))]
    return greedy(alive, None, _overlaps, exact_threshold(iou_threshold, fields[0]), labels(classes, boxes), *fields)


def _overlaps(rows: Tensor, threshold: Tensor, classes: Tensor, *fields: Tensor) -> Tensor:
    boxes = Rotated(*fields)
    return (iou(boxes.at(rows[:, None]), boxes) > threshold) & same_class(classes[rows[:, None]], classes)
