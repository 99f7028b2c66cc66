"""The NMS ops in plain ATen, and what their variants share. ``nms_blocks`` has the algorithm for upright boxes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from .._core.precision import compute_dtype
from .nms_blocks import survivors
from .precision import as_result, round_down_to_float32
from .tracing import while_loop

_BLOCK = 64


def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    order, kept = _suppress(dets, scores, iou_threshold)
    return order[kept]


def batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    order, kept = _suppress(boxes, scores, iou_threshold, classes=classes)
    return order[kept]


def tunable_nms(boxes: Tensor, scores: Tensor, classes: Tensor | None, iou_threshold: Tensor) -> Tensor:
    order, kept = _suppress(boxes, scores, iou_threshold, classes=classes)
    return order[kept]


def nms_padded(boxes: Tensor, scores: Tensor, iou_threshold: float, *options: Any) -> tuple[Tensor, Tensor]:
    output_size, score_threshold, classes = options
    return masked_nms(boxes, scores, classes, iou_threshold, above(scores, score_threshold), output_size)


def masked_nms(boxes: Tensor, scores: Tensor, classes: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    iou_threshold, candidates, output_size = options
    order, kept = _suppress(boxes, scores, iou_threshold, classes, candidates, enough=output_size)
    return padded(order, kept, output_size)


def above(scores: Tensor, threshold: float | None) -> Tensor | None:
    return None if threshold is None else scores.to(compute_dtype(scores)) > threshold


def padded(order: Tensor, kept: Tensor, output_size: int) -> tuple[Tensor, Tensor]:
    """``order[kept]``, cut or padded with -1, and how much of it is not padding."""
    # Whatever is not returned lands in one spare slot at the end.
    slot = torch.where(kept, kept.long().cumsum(0) - 1, output_size).clamp(max=output_size)
    indices = order.new_full((output_size + 1,), -1).scatter(0, slot, order)
    return as_result(indices[:-1], torch.int64), kept.sum().clamp(max=output_size)


def _suppress(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float | Tensor,
    classes: Tensor | None = None,
    candidates: Tensor | None = None,
    enough: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The indices by decreasing score, and which of them survive. Only the first ``enough`` survivors are certain."""
    dtype = compute_dtype(boxes, scores)
    order = scores.detach().to(compute_dtype(scores)).sort(descending=True, stable=True)[1]
    alive = torch.ones_like(order, dtype=torch.bool) if candidates is None else candidates[order]
    if statically_known_true(boxes.shape[0] == 0):
        return order, alive

    corners = boxes.detach().to(dtype)
    threshold = _rounded_down(exact_threshold(iou_threshold, corners), dtype)
    if classes is None:
        limit = None if enough is None else (enough, positions(order))
        return order, survivors(corners.index_select(0, order), threshold, alive, None, limit)
    names, ranks = classes.detach().index_select(0, order).sort(stable=True)
    groups = (~same_class(names, names.index_select(0, (positions(names) - 1).clamp(min=0)))).cumsum(0)
    corners, limit = corners.index_select(0, order.index_select(0, ranks)), None if enough is None else (enough, ranks)
    kept = survivors(corners, threshold, alive.index_select(0, ranks), groups, limit)
    return order, kept.scatter(0, ranks, kept)


def _rounded_down(threshold: Tensor, dtype: torch.dtype) -> Tensor:
    """A number of ``dtype`` is above the result just if it is above ``threshold``."""
    nearest = threshold.to(dtype)
    if threshold.dtype.itemsize <= dtype.itemsize:
        return nearest
    return torch.where(nearest > threshold, nearest.nextafter(torch.full_like(nearest, -torch.inf)), nearest)


def greedy(alive: Tensor, enough: int | None, overlaps: Callable[..., Tensor], *fields: Tensor) -> Tensor:
    """Which ranked boxes survive. ``overlaps(rows, *fields)`` says whether each of those would suppress each box.

    A step takes the best ``_BLOCK`` undecided boxes, settles them among themselves, and lets the survivors suppress all
    later boxes. No shape inside the loop depends on data, so it has an ONNX form.
    """

    # The boxes before `cursor` are decided: alive there means kept.
    def unfinished(alive: Tensor, cursor: Tensor, enough: Tensor, *_: Tensor) -> Tensor:
        decided = positions(alive) < cursor
        return (alive & ~decided).any() & ((alive & decided).sum() < enough)

    def step(alive: Tensor, cursor: Tensor, _: Tensor, *fields: Tensor) -> tuple[Tensor, Tensor]:
        position = positions(alive)
        rank = (alive & (position >= cursor)).long().cumsum(0)  # torch_xla's sum would stay boolean.
        # When the boxes run out, the rest of the block lies past the end and so has no later box to suppress.
        block = (rank <= torch.arange(_BLOCK, device=rank.device)[:, None]).sum(1)
        members = block.clamp(max=alive.shape[0] - 1)
        suppresses = overlaps(members, *fields) & (block[:, None] < position)
        survives = _settle(suppresses[:, members])
        return alive & ~(suppresses & survives[:, None]).any(0), block.amax(0) + 1

    limit = alive.new_full((), alive.shape[0] if enough is None else enough, dtype=torch.int64)
    return while_loop(unfinished, step, (alive, torch.zeros_like(limit)), (limit, *fields))[0]


def exact_threshold(threshold: float | Tensor, corners: Tensor) -> Tensor:
    """It has a dimension, since a comparison would round a scalar tensor to the dtype of the IoU."""
    if isinstance(threshold, Tensor):
        return threshold.detach()[None].clone()
    value = guard_scalar(threshold)
    return corners.new_full((1,), round_down_to_float32(value) if corners.dtype == torch.float32 else value)


def upright_iou(rows: Tensor, x1: Tensor, y1: Tensor, x2: Tensor, y2: Tensor) -> Tensor:
    area = (x2 - x1) * (y2 - y1)
    width = (torch.minimum(x2[rows], x2) - torch.maximum(x1[rows], x1)).clamp(min=0)
    height = (torch.minimum(y2[rows], y2) - torch.maximum(y1[rows], y1)).clamp(min=0)
    intersection = width * height
    return intersection / (area[rows] + area - intersection)


def columns(boxes: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Each a tensor of its own, since a loop's inputs may not share memory."""
    return [as_result(column, dtype) for column in boxes.detach().unbind(1)]


def labels(classes: Tensor | None, boxes: Tensor) -> Tensor:
    return boxes.new_zeros(boxes.shape[0], dtype=torch.int64) if classes is None else classes.detach().clone()


def same_class(first: Tensor, second: Tensor) -> Tensor:
    """NaNs are one class."""
    return (first == second) | (first.isnan() & second.isnan()) if first.is_floating_point() else first == second


def _settle(suppresses: Tensor) -> Tensor:
    """The greedy survivors of a block: the one set in which a box is present just if no member suppresses it.

    Only earlier boxes suppress, so each round makes at least one more box final.
    """

    def changed(survives: Tensor, before: Tensor, _: Tensor) -> Tensor:
        return (survives != before).any()

    def step(survives: Tensor, _: Tensor, suppresses: Tensor) -> tuple[Tensor, Tensor]:
        return ~(suppresses & survives[:, None]).any(0), survives.clone()

    return while_loop(changed, step, (suppresses.new_ones(_BLOCK), suppresses.new_zeros(_BLOCK)), (suppresses,))[0]


def positions(vector: Tensor) -> Tensor:
    return torch.arange(vector.shape[0], device=vector.device)
