"""The choice of proposals and of detections, with masks where detectron2 branches on what is finite or empty."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.shapes import smaller
from .library import MODELING, stand_in

_PROPOSALS, _HEADS = f"{MODELING}.proposal_generator", f"{MODELING}.roi_heads"
_UPRIGHT, _ROTATED = ("Boxes", "batched_nms", "Instances"), ("RotatedBoxes", "batched_nms_rotated", "Instances")


class _Kind(NamedTuple):
    """What a module of detectron2's has under the names above, and the numbers in one of its boxes."""

    boxes: Any
    nms: Any
    instances: Any
    width: int


def _kind(home: Any, names: tuple[str, ...], width: int) -> _Kind:
    return _Kind(getattr(home, names[0]), getattr(home, names[1]), getattr(home, names[2]), width)


def _finite_rows(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.isfinite() for tensor in tensors], 1).all(1)


@stand_in(f"{_PROPOSALS}.proposal_utils:find_top_rpn_proposals", "5db44cd06d20", keeps=_UPRIGHT)
def top_proposals(original: Callable[..., list[Any]], *args: Any) -> list[Any]:
    from detectron2.modeling.proposal_generator import proposal_utils

    return _top_proposals(_kind(proposal_utils, _UPRIGHT, 4), original, *args)


@stand_in(f"{_PROPOSALS}.rrpn:find_top_rrpn_proposals", "6f0ef8a7db31", keeps=_ROTATED)
def top_rotated_proposals(original: Callable[..., list[Any]], *args: Any) -> list[Any]:
    from detectron2.modeling.proposal_generator import rrpn

    return _top_proposals(_kind(rrpn, _ROTATED, 5), original, *args)


@stand_in(f"{_HEADS}.fast_rcnn:fast_rcnn_inference_single_image", "494693e47332", keeps=_UPRIGHT)
def detections(*args: Any) -> tuple[Any, Tensor]:
    from detectron2.modeling.roi_heads import fast_rcnn

    return _detections(_kind(fast_rcnn, _UPRIGHT, 4), *args)


@stand_in(f"{_HEADS}.rotated_fast_rcnn:fast_rcnn_inference_single_image_rotated", "59e6f775c404", keeps=_ROTATED)
def rotated_detections(*args: Any) -> tuple[Any, Tensor]:
    from detectron2.modeling.roi_heads import rotated_fast_rcnn

    return _detections(_kind(rotated_fast_rcnn, _ROTATED, 5), *args)


def _top_proposals(
    kind: _Kind, original: Any, levels: list[Tensor], logits: list[Tensor], image_sizes: Any, *options: Any
) -> list[Any]:
    iou_threshold, per_level, per_image, min_size, training = options
    best = [level.topk(smaller(level.shape[1], per_level)) for level in logits]
    corners = torch.cat(
        [
            level.gather(1, rows[:, :, None].expand(-1, -1, kind.width))
            for level, (_, rows) in zip(levels, best, strict=True)
        ],
        1,
    )
    scores = torch.cat([values for values, _ in best], 1)
    groups = torch.cat([torch.full_like(rows[0], index) for index, (_, rows) in enumerate(best)])
    if training and not (corners.isfinite().all() & scores.isfinite().all()):
        return original(levels, logits, image_sizes, *options)  # It raises an error that trainers look for.
    found = []
    for index, image_size in enumerate(image_sizes):
        finite = _finite_rows(corners[index], scores[index, :, None])
        boxes = kind.boxes(torch.where(finite[:, None], corners[index], 0))
        boxes.clip(image_size)
        rows = (finite & boxes.nonempty(threshold=min_size)).nonzero()[:, 0]
        rows = rows[kind.nms(boxes.tensor[rows], scores[index, rows], groups[rows], iou_threshold)[:per_image]]
        found.append(kind.instances(image_size, proposal_boxes=boxes[rows], objectness_logits=scores[index, rows]))
    return found


def _detections(
    kind: _Kind, corners: Tensor, scores: Tensor, image_size: Any, min_score: float, iou_threshold: float, most: int
) -> tuple[Any, Tensor]:
    finite, per_row = _finite_rows(corners, scores), corners.shape[1] // kind.width
    every = kind.boxes(torch.where(finite[:, None], corners, 0).reshape(-1, kind.width))
    every.clip(image_size)
    rows, classes = ((scores[:, :-1] > min_score) & finite[:, None]).nonzero().unbind(1)
    boxes, scores = every.tensor[rows if per_row == 1 else rows * per_row + classes], scores[rows, classes]
    keep = kind.nms(boxes, scores, classes, iou_threshold)
    keep = keep[:most] if most >= 0 else keep
    fields = {"pred_boxes": kind.boxes(boxes[keep]), "scores": scores[keep], "pred_classes": classes[keep]}
    return kind.instances(image_size, **fields), finite.cumsum(0)[rows[keep]] - 1  # Its rows count finite ones only.
