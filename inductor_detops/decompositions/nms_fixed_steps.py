"""Exact greedy non-maximum suppression in a fixed number of steps, for devices where a loop cannot depend on data.

A step keeps the best box that is still undecided and drops those that it suppresses, so ``k`` steps give the first
``k`` survivors. No shape depends on data and no tensor is larger than the boxes.

``nms_padded`` takes ``output_size`` steps and never reads a value. The length of the result of ``nms`` has to reach
the host anyway, so it takes its steps in rounds, all of them the same graph, until no box is undecided.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from .nms import above, same_class
from .precision import round_down_to_float32

_STEPS_IN_A_ROUND = 128

#: From the state and the constants to the next state and one scalar.
Step = Callable[..., tuple[Tensor, Tensor]]


def _repeat_in_python(step: Step, state: Tensor, constants: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    results = []
    for _ in range(count):
        state, result = step(state, *constants)
        results.append(result)
    return state, torch.stack(results)


class Runner(NamedTuple):
    """How a device takes steps.

    Attributes:
        repeat: Takes ``count`` steps, and returns the last state and each step's scalar.
        evaluate: Has a lazy device compute some tensors now, so that what follows starts a new graph.
    """

    repeat: Callable[[Step, Tensor, Sequence[Tensor], int], tuple[Tensor, Tensor]] = _repeat_in_python
    evaluate: Callable[[Sequence[Tensor]], None] = lambda tensors: None


EAGER = Runner()


def nms(dets: Tensor, scores: Tensor, iou_threshold: float, *, runner: Runner = EAGER) -> Tensor:
    return batched_nms(dets, scores, None, iou_threshold, runner=runner)


def batched_nms(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, iou_threshold: float, *, runner: Runner = EAGER
) -> Tensor:
    if boxes.shape[0] == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    order, undecided, fields = _ranked(boxes, scores, classes, None)
    # The inputs too, or the network behind them would run again when the caller indexes them.
    runner.evaluate([boxes, scores, order, undecided, *fields])
    steps = min(_STEPS_IN_A_ROUND, boxes.shape[0] + 1)
    rounds: list[Tensor] = []
    total = 0
    while total == len(rounds) * steps:
        undecided, indices, count = _take_steps(runner, steps, order, undecided, fields, iou_threshold)
        runner.evaluate([undecided, indices, count])
        rounds.append(indices)
        total += int(count)
    return torch.cat(rounds)[:total].clone()


def tunable_nms(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, iou_threshold: Tensor, *, runner: Runner = EAGER
) -> Tensor:
    return batched_nms(boxes, scores, classes, iou_threshold.item(), runner=runner)


def nms_padded(boxes: Tensor, scores: Tensor, *options: Any, runner: Runner = EAGER) -> tuple[Tensor, Tensor]:
    iou_threshold, output_size, score_threshold, classes = options
    return masked_nms(boxes, scores, classes, iou_threshold, above(scores, score_threshold), output_size, runner=runner)


def masked_nms(boxes: Tensor, scores: Tensor, *options: Any, runner: Runner = EAGER) -> tuple[Tensor, Tensor]:
    classes, iou_threshold, candidates, output_size = options
    if not isinstance(iou_threshold, float | int):
        iou_threshold = iou_threshold.item()
    steps = min(output_size, boxes.shape[0])
    padding = boxes.new_full((output_size - steps,), -1, dtype=torch.int64)
    if steps == 0:
        return padding, padding.new_zeros(())
    _, indices, count = _take_steps(runner, steps, *_ranked(boxes, scores, classes, candidates), iou_threshold)
    return torch.cat([indices, padding]), count


def _ranked(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, candidates: Tensor | None
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The indices by decreasing score, the first state, and the corners and classes in that order.

    The state holds each undecided box's rank, and the number of boxes for each of the others.
    """
    corners = boxes.detach().to(compute_dtype(boxes, scores))
    scores = scores.detach().to(compute_dtype(scores))
    # XLA sorts by the sign bit too: a negative NaN would come last, and -0 after 0.
    scores = torch.where(scores.isnan(), torch.nan, torch.where(scores == 0, 0, scores))
    order = scores.sort(descending=True, stable=True)[1]
    undecided = torch.arange(order.shape[0], device=order.device)
    if candidates is not None:
        undecided = torch.where(candidates[order], undecided, order.shape[0])
    fields = list(corners.unbind(1))
    if classes is not None:
        fields.append(classes.detach().to(compute_dtype(classes) if classes.is_floating_point() else torch.int64))
    # Not index_select: given a sort's indices, torch_xla's ends the process.
    return order, undecided, [field[order] for field in fields]


def _take_steps(
    runner: Runner, count: int, order: Tensor, undecided: Tensor, fields: Sequence[Tensor], iou_threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The state afterwards, the index that each step kept or else -1, and how many kept one."""
    if fields[0].dtype == torch.float32:
        iou_threshold = round_down_to_float32(iou_threshold)
    undecided, ranks = runner.repeat(functools.partial(_step, iou_threshold), undecided, fields, count)
    found = ranks < order.shape[0]
    return undecided, torch.where(found, order[torch.where(found, ranks, 0)], -1), found.sum()


def _step(iou_threshold: float, undecided: Tensor, *fields: Tensor) -> tuple[Tensor, Tensor]:
    total = undecided.shape[0]
    best = undecided.amin(0)
    box = [field[best.clamp(max=total - 1)[None]] for field in fields]
    return torch.where((undecided == best) | _suppresses(box, fields, iou_threshold), total, undecided), best


def _suppresses(box: Sequence[Tensor], others: Sequence[Tensor], iou_threshold: float) -> Tensor:
    width, height = (
        (torch.minimum(box[axis + 2], others[axis + 2]) - torch.maximum(box[axis], others[axis])).clamp(min=0)
        for axis in range(2)
    )
    first, second = (_rounded_product(x2 - x1, y2 - y1) for x1, y1, x2, y2, *_ in (box, others))
    intersection = _rounded_product(width, height)
    overlaps = intersection / (first + second - intersection) > iou_threshold
    for mine, theirs in zip(box[4:], others[4:], strict=True):
        overlaps = overlaps & same_class(mine, theirs)
    return overlaps


def _rounded_product(left: Tensor, right: Tensor) -> Tensor:
    """A product that XLA cannot fuse with the sum that takes it, which could round an IoU across the threshold."""
    return torch.where(left.isnan(), left, left * right)
