"""Soft-NMS, of Bodla et al. 2017.

Within a class each pick's score is at most the last one's, and a tie goes to the lower index. So a stable sort of the
scores that the boxes have when they are picked gives the order of the picks.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.precision import widen
from .checks import check_at_least, check_floating, check_per_row
from .definition import OpDefinition, Policy
from .ranking import best_first, check_ranked, check_sigma, is_gaussian

_OP, _FILE = "soft_nms", "soft_nms_scores"


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    method: str = "linear",
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 0.001,
    classes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Picks the best box, decays the scores of those that it overlaps, and repeats. The defaults are mmcv's.

    Args:
        boxes: [N,4], as x1, y1, x2, y2.
        scores: [N]. Of equal scores, the lower index comes first.
        method: An overlap leaves ``1 - iou`` of a score if ``"linear"``, and ``exp(-iou² / sigma)`` if ``"gaussian"``.
        iou_threshold: The linear decay applies only to an IoU above this.
        sigma: For the Gaussian decay.
        min_score: At least 0. A box is left out once its score is below this, or if it is NaN.
        classes: [N]. Boxes of different classes do not decay each other.

    Returns:
        The indices in the order in which they were picked, and the score that each had then. Neither has a gradient.
    """
    options = is_gaussian(_OP, method), iou_threshold, sigma, min_score
    keep, picked = best_first(
        torch.ops.detops.soft_nms_scores(boxes.detach(), widen(scores.detach()), classes, *options), 0
    )
    return keep, picked.to(scores.dtype)


def _check(boxes: Tensor, scores: Tensor, classes: Tensor | None, *options: Any) -> None:
    check_ranked(_OP, boxes, classes, 4)
    check_per_row(_OP, "boxes", boxes, scores=scores)
    check_floating(_OP, scores=scores)
    check_sigma(_OP, options[2])
    check_at_least(_OP, 0, min_score=options[3])


OPS = (
    OpDefinition(
        name="detops::soft_nms_scores",  # -inf for a box that is never picked.
        schema="(Tensor boxes, Tensor scores, Tensor? classes, bool gaussian, float iou_threshold, float sigma, "
        "float min_score) -> Tensor",
        check=_check,
        fake=lambda boxes, scores, *_: scores.new_empty(scores.shape),
        policy=Policy(geometry=("boxes", "scores"), indices=("classes",), results=("scores",)),
        boxes=("boxes",),
        sample=lambda scene: (*scene.candidates(), False, 0.3, 0.5, 0.0),
        decomposition=_FILE,
        header=f"{_FILE}.h",
        triton=_FILE,
        onnx_decomposes=True,
    ),
)
