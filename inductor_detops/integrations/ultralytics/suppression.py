"""``non_max_suppression`` with no clock and no branch on how many candidates an image has.

Ultralytics gives up on the rest of a batch after some seconds. This takes as long as it needs.
"""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor

from ..._compat.shapes import is_known, smaller
from ...ops import fast_nms
from .library import stand_in

_KEEPS = ("xywh2xyxy", "LOGGER")
_HELPERS = (
    "TorchNMS.fast_nms",
    *(f"ultralytics.utils.metrics:{name}" for name in ("batch_probiou", "_get_covariance_matrix")),
)


def _is_wanted(labels: Tensor, classes: Any) -> Tensor:
    return (labels[:, None] == torch.as_tensor(classes, device=labels.device)).any(1)


def _candidates(by_class: Tensor, min_score: float, classes: Any, multi_label: bool, most: int) -> list[Tensor]:
    """The anchors, labels and scores of those that pass the filters, from ``[classes, anchors]``."""
    if multi_label:
        anchors, labels = (min_score < by_class.T).nonzero().unbind(1)
        scores = by_class[labels, anchors]
    else:
        anchors = (by_class.amax(0) > min_score).nonzero()[:, 0]
        scores, labels = by_class.T[anchors].max(1)
    found = [anchors, labels, scores]
    if classes is not None:
        rows = _is_wanted(labels, classes).nonzero()[:, 0]
        found = [column[rows] for column in found]
    if not is_known((by_class.numel() if multi_label else by_class.shape[1]) <= most):
        best = found[2].argsort(descending=True)[: smaller(found[2].shape[0], most)]
        found = [column[best] for column in found]
    return found


@stand_in("ultralytics.utils.nms:non_max_suppression", "60bb280a5b8a", helpers=_HELPERS, keeps=_KEEPS)
def suppress(original: Callable[..., Any], predictions: Any, min_score: float, iou: float, *options: Any) -> Any:
    from ultralytics.utils import nms as home

    classes, agnostic, multi_label, most, count, _, most_candidates, spacing, rotated, end2end, with_anchors = options
    batch = predictions[0] if isinstance(predictions, list | tuple) else predictions
    # That code has no branch on data for a head that needs no NMS, and has its own errors for thresholds.
    in_range = all([isinstance(each, Tensor) or 0 <= each <= 1 for each in (min_score, iou)])  # noqa: C419
    if end2end or with_anchors or batch.shape[-1] == 6 or not in_range:
        return original(predictions, min_score, iou, *options)
    count = count or batch.shape[1] - 4
    found = []
    for image in batch.unbind():
        anchors, labels, scores = _candidates(image[4 : 4 + count], min_score, classes, multi_label, most_candidates)
        boxes, rest, labels = image[:4].T[anchors], image[4 + count :].T[anchors], labels[:, None].float()
        # Classes are kept apart by moving their boxes. That rounds the corners, and eager's answer depends on it.
        shift = labels * (0 if agnostic else spacing)
        if rotated:
            moved = torch.cat([boxes[:, :2] + shift, boxes[:, 2:], rest[:, -1:]], 1)
            keep = fast_nms(moved, scores, iou, probabilistic=True, radians=True, clockwise=True)
        else:
            boxes = home.xywh2xyxy(boxes)
            keep = torchvision.ops.nms(boxes + shift, scores.to((boxes + shift).dtype), iou)
        keep = keep[:most]
        found.append(torch.cat([boxes[keep], scores[keep, None], labels[keep], rest[keep]], 1))
    return found
