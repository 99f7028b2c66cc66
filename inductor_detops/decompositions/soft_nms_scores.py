"""Soft-NMS, a pick at a time: the score that each box has when it is picked, or -inf if it falls below the least."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from .._core.precision import compute_dtype
from .nms import columns, exact_threshold, labels, positions, same_class, upright_iou
from .precision import as_result
from .tracing import while_loop


def soft_nms_scores(boxes: Tensor, scores: Tensor, classes: Tensor | None, gaussian: bool, *options: float) -> Tensor:
    iou_threshold, sigma, min_score = map(guard_scalar, options)
    if statically_known_true(boxes.shape[0] == 0):
        return scores.new_empty(0)

    def unfinished(current: Tensor, *_: Tensor) -> Tensor:
        return (current >= min_score).sum() > 0  # In ONNX, `any` of no elements is true.

    def step(
        current: Tensor, picked: Tensor, threshold: Tensor, classes: Tensor, *corners: Tensor
    ) -> tuple[Tensor, ...]:
        # With a spare one, a tracer need not know that there are boxes.
        best = torch.cat([torch.where(current >= min_score, current, -1), current.new_full((1,), -1)]).argmax(0, True)
        iou = upright_iou(best, *corners)
        iou = torch.where((iou > threshold) & same_class(classes[best], classes), iou, 0)
        decayed = current * ((-iou * iou / sigma).exp() if gaussian else 1 - iou)
        is_best = positions(current) == best
        return torch.where(is_best | (current < 0), -1, decayed), torch.where(is_best, current, picked)

    current = as_result(scores.detach(), compute_dtype(boxes, scores))
    threshold = exact_threshold(0.0 if gaussian else iou_threshold, current)
    constants = threshold, labels(classes, boxes), *columns(boxes, current.dtype)
    _, picked = while_loop(unfinished, step, (current, torch.full_like(current, -torch.inf)), constants)
    return as_result(picked, scores.dtype)
