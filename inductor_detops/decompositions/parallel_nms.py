"""Fast NMS and Matrix NMS of ranked boxes, in which a box's fate hangs on the better ones whatever their own.

Both are maxima over the better boxes, taken ``_BLOCK`` of those at a time.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._core.precision import compute_dtype
from .nms import columns, exact_threshold, labels, positions, same_class, upright_iou
from .precision import as_result
from .tracing import while_loop

_BLOCK = 64
_GUARD = 1e-7  # Ultralytics' guard against zeros.


def fast_nms_mask(boxes: Tensor, classes: Tensor | None, iou_threshold: Tensor, probabilistic: bool) -> Tensor:
    fields = columns(boxes, compute_dtype(boxes))
    overlap = _largest(_probabilistic_iou if probabilistic else upright_iou, labels(classes, boxes), *fields)
    return ~(overlap > exact_threshold(iou_threshold, overlap))


def matrix_nms_decay(boxes: Tensor, classes: Tensor | None, gaussian: bool, sigma: float) -> Tensor:
    corners, classes = columns(boxes, compute_dtype(boxes)), labels(classes, boxes)

    def measure(rows: Tensor, suffered: Tensor, *corners: Tensor) -> Tensor:
        return matrix_loss(upright_iou(rows, *corners), suffered[rows], gaussian)

    suffered = _largest(upright_iou, classes, *corners).clamp(min=0)
    return as_result(matrix_decay(_largest(measure, classes, suffered, *corners), gaussian, sigma), boxes.dtype)


def matrix_loss(iou: Tensor, suffered: Tensor, gaussian: bool) -> Tensor:
    """What a better box takes: its overlap, less the largest overlap that it has itself with a still better one."""
    return iou * iou - suffered * suffered if gaussian else (iou - suffered) / (1 - suffered)


def matrix_decay(loss: Tensor, gaussian: bool, sigma: float) -> Tensor:
    return (-loss.clamp(min=0) / sigma).exp() if gaussian else 1 - loss.clamp(min=0)


def _probabilistic_iou(rows: Tensor, x: Tensor, y: Tensor, across: Tensor, down: Tensor, skew: Tensor) -> Tensor:
    """One minus the Hellinger distance between normal distributions with these means and covariances."""
    own = (across * down - skew * skew).clamp(min=0)
    dx, dy, across, down, skew = x[rows] - x, y[rows] - y, across[rows] + across, down[rows] + down, skew[rows] + skew
    determinant = across * down - skew * skew
    apart = (across * dy * dy + down * dx * dx - 2 * skew * dx * dy) / (determinant + _GUARD)
    unlike = (determinant / (4 * (own[rows] * own).sqrt() + _GUARD) + _GUARD).log()
    return 1 - (1 - (-(apart / 4 + unlike / 2).clamp(_GUARD, 100.0)).exp() + _GUARD).sqrt()


def _largest(measure: Callable[..., Tensor], classes: Tensor, *fields: Tensor) -> Tensor:
    """For each box, over the better ones of its class. It passes over a NaN, and is -inf where there are none."""
    most = torch.full_like(fields[0], -torch.inf)
    if statically_known_true(most.shape[0] == 0):
        return most

    def unfinished(most: Tensor, first: Tensor, *_: Tensor) -> Tensor:
        return first < most.shape[0]

    def step(most: Tensor, first: Tensor, classes: Tensor, *fields: Tensor) -> tuple[Tensor, Tensor]:
        rows = (first + torch.arange(_BLOCK, device=most.device)[:, None]).clamp(max=most.shape[0] - 1)
        values = measure(rows, *fields)
        counts = (rows < positions(most)) & same_class(classes[rows], classes) & ~values.isnan()
        return torch.maximum(most, torch.where(counts, values, -torch.inf).amax(0)), first + _BLOCK

    return while_loop(unfinished, step, (most, most.new_zeros((), dtype=torch.int64)), (classes, *fields))[0]
