"""Fast NMS and Matrix NMS, in which a box's fate hangs on the better ones whatever their own."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._core.precision import widen
from ..decompositions.nms import same_class
from ..decompositions.parallel_nms import matrix_decay, matrix_loss
from .checks import check_dtype, check_floating, check_same_device, check_shape
from .definition import OpDefinition, Policy
from .inputs import Scene
from .ranking import as_scalar, best_first, by_score, check_ranked, check_sigma, is_gaussian, widest_float

_FILE = "parallel_nms"


def fast_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    classes: Tensor | None = None,
    *,
    probabilistic: bool = False,
    radians: bool = False,
    clockwise: bool = False,
) -> Tensor:
    """YOLACT's Fast NMS: the indices, by decreasing score, of the boxes that no better one overlaps, kept or not.

    Args:
        boxes: [N,4], as x1, y1, x2, y2.
        scores: [N]. Of equal scores, the lower index comes first.
        iou_threshold: A box is dropped if its IoU with a better one is above this.
        classes: [N]. Boxes of different classes do not suppress each other.
        probabilistic: The boxes are rotated ones, [N,5], and the IoU is that of their normal distributions.
        radians: Their angles are in radians, as Ultralytics' are.
        clockwise: Their angles are clockwise, as Ultralytics' are.
    """
    check_ranked("fast_nms", boxes, classes, 5 if probabilistic else 4)
    order, classes = by_score("fast_nms", "boxes", boxes, scores, classes)
    ranked = _as_gaussians(boxes.detach()[order], radians, clockwise) if probabilistic else boxes.detach()[order]
    threshold = as_scalar(iou_threshold, boxes.device)
    return order[torch.ops.detops.fast_nms_mask(ranked, classes, threshold, probabilistic).nonzero()[:, 0]]


def _as_gaussians(boxes: Tensor, radians: bool, clockwise: bool) -> Tensor:
    """The mean of each box's points, their variances in x and y, and their covariance."""
    x, y, width, height, angle = widen(boxes).unbind(1)
    angle = angle * ((1 if radians else math.pi / 180) * (1 if clockwise else -1))
    cos, sin, along, across = angle.cos(), angle.sin(), width.square() / 12, height.square() / 12
    variances = along * cos.square() + across * sin.square(), along * sin.square() + across * cos.square()
    return torch.stack([x, y, *variances, (along - across) * cos * sin], 1)


def matrix_nms(
    regions: Tensor,
    scores: Tensor,
    *,
    method: str = "gaussian",
    sigma: float = 0.5,
    min_score: float = 0.0,
    classes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """SOLOv2's Matrix NMS: indices and decayed scores, best first.

    Args:
        regions: Boxes, [N,4] as x1, y1, x2, y2, or boolean masks, [N,H,W].
        scores: [N]. Of equal scores, the lower index comes first.
        method: An overlap leaves ``1 - iou`` of a score if ``"linear"``, and ``exp(-iou² / sigma)`` if ``"gaussian"``.
        sigma: As in the paper. MMDetection's is its reciprocal.
        min_score: A region is left out if its decayed score is below this.
        classes: [N]. Regions of different classes do not decay each other.
    """
    gaussian = is_gaussian("matrix_nms", method)
    check_sigma("matrix_nms", sigma)
    if regions.dim() > 2:
        check_shape("matrix_nms", "masks", regions, ("N", "H", "W"))
        check_dtype("matrix_nms", "masks", regions, torch.bool)
    check_floating("matrix_nms", scores=scores)
    nans_last = torch.where(scores.isnan(), -torch.inf, scores)  # They are left out, so they must decay nothing.
    order, classes = by_score("matrix_nms", "regions", regions, nans_last, classes)
    ranked = regions.detach()[order]
    if regions.dim() == 3:
        decay = matrix_decay(_loss_of_masks(ranked, classes, gaussian), gaussian, sigma)
    else:
        decay = torch.ops.detops.matrix_nms_decay(widen(ranked), classes, gaussian, sigma)
    keep, decayed = best_first(widen(scores) * decay.scatter(0, order, decay), min_score)
    return keep, decayed.to(scores.dtype)


def _loss_of_masks(ranked: Tensor, classes: Tensor | None, gaussian: bool) -> Tensor:
    shared = torch.ops.detops.mask_intersections(ranked.flatten(1))
    rank = torch.arange(ranked.shape[0], device=ranked.device)
    areas, counts = shared[rank, rank], (rank[:, None] < rank) & (shared > 0)
    counts = counts if classes is None else counts & same_class(classes[:, None], classes)
    iou = torch.where(counts, shared / (areas[:, None] + areas - shared), 0)

    def largest(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values.nan_to_num(0), (0, 0, 0, 1)).amax(0)  # There may be no masks.

    return largest(matrix_loss(iou, largest(iou)[:, None], gaussian))


def _check_mask(boxes: Tensor, classes: Tensor | None, iou_threshold: Tensor, probabilistic: bool) -> None:
    check_ranked("fast_nms", boxes, classes, 4 + probabilistic)
    check_shape("fast_nms", "iou_threshold", iou_threshold, ())
    check_dtype("fast_nms", "iou_threshold", iou_threshold, widest_float(boxes.device))
    check_same_device("fast_nms", boxes=boxes, iou_threshold=iou_threshold)


def _check_decay(boxes: Tensor, classes: Tensor | None, gaussian: bool, sigma: float) -> None:
    check_ranked("matrix_nms", boxes, classes, 4)
    check_sigma("matrix_nms", sigma)


def _sample(*options: Any, scene: Scene) -> tuple[Any, ...]:
    boxes, scores, classes = scene.candidates()
    return boxes[order := scores.argsort()], classes[order], *options


_define = functools.partial(
    OpDefinition, boxes=("boxes",), decomposition=_FILE, header=f"{_FILE}.h", triton=_FILE, onnx_decomposes=True
)
# Both take a list that has the best box first.
OPS = (
    _define(
        name="detops::fast_nms_mask",  # If `probabilistic`, a row is what `_as_gaussians` makes.
        schema="(Tensor boxes, Tensor? classes, Tensor iou_threshold, bool probabilistic) -> Tensor",
        check=_check_mask,
        fake=lambda boxes, *_: boxes.new_empty(boxes.shape[0], dtype=torch.bool),
        policy=Policy(geometry=("boxes",), indices=("classes", "iou_threshold")),
        sample=lambda scene: _sample(torch.tensor(0.5, dtype=torch.float64), False, scene=scene),
    ),
    _define(
        name="detops::matrix_nms_decay",
        schema="(Tensor boxes, Tensor? classes, bool gaussian, float sigma) -> Tensor",
        check=_check_decay,
        fake=lambda boxes, *_: boxes.new_empty(boxes.shape[0]),
        policy=Policy(geometry=("boxes",), indices=("classes",), results=("boxes",)),
        sample=lambda scene: _sample(True, 0.5, scene=scene),
    ),
)
