"""The choice of proposals and of detections, with masks where detectron2 branches on what is finite or empty."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat.shapes import smaller
from .library import MODELING, stand_in

_KEEPS = ("batched_nms", "Boxes", "Instances")


def _finite_rows(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.isfinite() for tensor in tensors], 1).all(1)


@stand_in(f"{MODELING}.proposal_generator.proposal_utils:find_top_rpn_proposals", "5db44cd06d20", keeps=_KEEPS)
def top_proposals(
    original: Callable[..., list[Any]], levels: list[Tensor], logits: list[Tensor], image_sizes: Any, *options: Any
) -> list[Any]:
    from detectron2.modeling.proposal_generator import proposal_utils as home

    iou_threshold, per_level, per_image, min_size, training = options
    best = [level.topk(smaller(level.shape[1], per_level)) for level in logits]
    corners = torch.cat(
        [level.gather(1, rows[:, :, None].expand(-1, -1, 4)) for level, (_, rows) in zip(levels, best, strict=True)], 1
    )
    scores = torch.cat([values for values, _ in best], 1)
    groups = torch.cat([torch.full_like(rows[0], index) for index, (_, rows) in enumerate(best)])
    if training and not (corners.isfinite().all() & scores.isfinite().all()):
        return original(levels, logits, image_sizes, *options)  # It raises an error that trainers look for.
    found = []
    for index, image_size in enumerate(image_sizes):
        finite = _finite_rows(corners[index], scores[index, :, None])
        boxes = home.Boxes(torch.where(finite[:, None], corners[index], 0))
        boxes.clip(image_size)
        rows = (finite & boxes.nonempty(threshold=min_size)).nonzero()[:, 0]
        rows = rows[home.batched_nms(boxes.tensor[rows], scores[index, rows], groups[rows], iou_threshold)[:per_image]]
        found.append(home.Instances(image_size, proposal_boxes=boxes[rows], objectness_logits=scores[index, rows]))
    return found


@stand_in(f"{MODELING}.roi_heads.fast_rcnn:fast_rcnn_inference_single_image", "494693e47332", keeps=_KEEPS)
def detections(
    corners: Tensor, scores: Tensor, image_size: Any, min_score: float, iou_threshold: float, most: int
) -> tuple[Any, Tensor]:
    from detectron2.modeling.roi_heads import fast_rcnn as home

    finite, per_row = _finite_rows(corners, scores), corners.shape[1] // 4
    every = home.Boxes(torch.where(finite[:, None], corners, 0).reshape(-1, 4))
    every.clip(image_size)
    rows, classes = ((scores[:, :-1] > min_score) & finite[:, None]).nonzero().unbind(1)
    boxes, scores = every.tensor[rows if per_row == 1 else rows * per_row + classes], scores[rows, classes]
    keep = home.batched_nms(boxes, scores, classes, iou_threshold)
    keep = keep[:most] if most >= 0 else keep
    fields = {"pred_boxes": home.Boxes(boxes[keep]), "scores": scores[keep], "pred_classes": classes[keep]}
    return home.Instances(image_size, **fields), finite.cumsum(0)[rows[keep]] - 1  # Its rows count finite ones only.
