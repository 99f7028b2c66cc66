"""The NMS ops that know about classes, on torchvision's ``nms``, for real tensors. They wait for the device."""

import torch
from torch import Tensor

from .precision import round_down_to_float32

ONE_CALL_ON = ("cuda",)  # Where a call costs a wait, and pairs of boxes cost little.
_MOST_IN_ONE_CALL = 25_000  # That kernel keeps a bit for each pair.
_FARTHEST_SHIFT = 2.0**30  # Up to here a corner in fp64 keeps 22 bits behind the point.


def _for_wide_boxes(threshold: float) -> float:
    """CUDA's kernel takes an fp32 number. With this one, an IoU that equals the threshold fares as it does in fp32."""
    below, above = round_down_to_float32(threshold), -round_down_to_float32(-threshold)
    return above if threshold - below < above - threshold else below


def batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    classes = classes.nan_to_num(torch.inf) if classes.is_floating_point() else classes.long()
    # Within a class and between classes, ties go to the lower index: hence the stable sorts.
    labels, by_class = classes.sort(stable=True)
    if boxes.device.type in ONE_CALL_ON and 0 < len(boxes) <= _MOST_IN_ONE_CALL and iou_threshold >= 0:
        # Each class is moved to a place of its own. In fp32 that would round the corners.
        wide = boxes.double()
        shifted = wide + torch.searchsorted(labels, classes.contiguous())[:, None] * (wide.max() - wide.min() + 1)
        if shifted.abs().max() < _FARTHEST_SHIFT:
            threshold = iou_threshold if boxes.dtype == torch.float64 else _for_wide_boxes(iou_threshold)
            return torch.ops.torchvision.nms(shifted, scores.double(), threshold)
    kept = torch.zeros_like(scores, dtype=torch.bool)
    for members in by_class.split(labels.unique_consecutive(return_counts=True)[1].tolist()):
        kept[members[torch.ops.torchvision.nms(boxes[members], scores[members], iou_threshold)]] = True
    ranked = scores.argsort(descending=True, stable=True)
    return ranked[kept[ranked]]


def tunable_nms(boxes: Tensor, scores: Tensor, classes: Tensor | None, iou_threshold: Tensor) -> Tensor:
    if classes is None:
        return torch.ops.torchvision.nms(boxes, scores, iou_threshold.item())
    return batched_nms(boxes, scores, classes, iou_threshold.item())


def masked_nms(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: Tensor | float,
    candidates: Tensor,
    output_size: int,
) -> tuple[Tensor, Tensor]:
    (ranked,), iou = torch.where(candidates), float(iou_threshold)
    ranked = ranked[scores[ranked].argsort(descending=True, stable=True)]
    # A box's fate depends on better boxes alone, so the rest need no look once the best have given enough.
    keep, reach = ranked[:0], 0
    while len(keep) < output_size and reach < len(ranked):
        reach = 4 * max(reach, output_size)
        rows = ranked[:reach]
        labels = torch.zeros_like(rows) if classes is None else classes[rows]
        keep = rows[batched_nms(boxes[rows], scores[rows], labels, iou)[:output_size]]
    return torch.nn.functional.pad(keep, (0, output_size - len(keep)), value=-1), keep.new_tensor(len(keep))
