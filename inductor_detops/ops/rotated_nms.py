"""Greedy non-maximum suppression of rotated boxes."""

from typing import Any

import torch
from torch import Tensor

from .._core.precision import widen
from ..decompositions.nms import padded
from .angles import in_degrees
from .checks import check_at_least
from .definition import OpDefinition, Policy
from .inputs import Scene
from .ranking import by_score, check_ranked

_OP, _FILE = "nms_rotated", "rotated_nms"


def nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    classes: Tensor | None = None,
    *,
    radians: bool = False,
    clockwise: bool = False,
) -> Tensor:
    """The indices of the rotated boxes that non-maximum suppression keeps, by decreasing score.

    Args:
        boxes: [N,5], as centre x, centre y, width, height and degrees anticlockwise.
        scores: [N]. Of equal scores, the lower index comes first.
        iou_threshold: A box is dropped if its IoU with a better one that is kept is above this.
        classes: [N]. Boxes of different classes do not suppress each other.
        radians: The angles are in radians, as mmcv's are.
        clockwise: The angles are clockwise, as mmcv's are.
    """
    order, ranked, classes = _ranked(boxes, scores, classes, radians, clockwise)
    return order[torch.ops.detops.nms_rotated_mask(ranked, classes, iou_threshold).nonzero()[:, 0]]


def nms_rotated_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    output_size: int,
    score_threshold: float | None = None,
    classes: Tensor | None = None,
    radians: bool = False,
    clockwise: bool = False,
) -> tuple[Tensor, Tensor]:
    """``nms_rotated`` in shapes that do not depend on data, with the arguments and results of ``nms_padded``."""
    check_at_least("nms_rotated_padded", 0, output_size=output_size)
    order, ranked, classes = _ranked(boxes, scores, classes, radians, clockwise)
    takes_part = torch.ones_like(order).bool() if score_threshold is None else widen(scores)[order] > score_threshold
    ranked = torch.where(takes_part[:, None], ranked, torch.nan)  # Such a box suppresses nothing.
    return padded(order, torch.ops.detops.nms_rotated_mask(ranked, classes, iou_threshold) & takes_part, output_size)


def _ranked(boxes: Tensor, scores: Tensor, classes: Tensor | None, *convention: bool) -> tuple[Tensor, Tensor, Any]:
    check_ranked(_OP, boxes, classes, 5)
    order, classes = by_score(_OP, "boxes", boxes, scores, classes)
    return order, in_degrees(boxes.detach()[order], *convention), classes


def _sample(scene: Scene) -> tuple[Any, ...]:
    boxes, scores, classes = scene.candidates()
    return scene.turned(boxes)[order := scores.argsort()], classes[order], 0.5


OPS = (
    OpDefinition(
        name="detops::nms_rotated_mask",  # Which boxes survive, of a list that has the best first.
        schema="(Tensor boxes, Tensor? classes, float iou_threshold) -> Tensor",
        check=lambda boxes, classes, _: check_ranked(_OP, boxes, classes, 5),
        fake=lambda boxes, *_: boxes.new_empty(boxes.shape[0], dtype=torch.bool),
        policy=Policy(geometry=("boxes",), indices=("classes",)),
        boxes=("boxes",),
        sample=_sample,
        decomposition=_FILE,
        header=f"{_FILE}.h",
        triton=_FILE,
        onnx_decomposes=True,
    ),
)
