"""Rows for the ops of Fast NMS, Matrix NMS and Soft-NMS. Each reference follows its paper, with the whole matrix."""

import torch

from . import nms, rotated
from .draw import laid_out
from .table import OpInfo, upcast, wrong_dtype, wrong_shape


def _scenes(draw, dtype):
    for count, layout, by_class in [
        (draw.integer(20, 30), "contiguous", True),
        (draw.integer(130, 150), "strided", False),
        (draw.integer(65, 80), "channels_last", True),
        (33, "offset", False),
        (1, "contiguous", False),
        (0, "contiguous", True),
    ]:
        boxes = draw.boxes(count, 200, 300, overhang=0.1)
        boxes[count - count // 2 :] = boxes[: count // 2] + 3 * draw.normal(count // 2, 4)
        if count > 30:
            boxes[3], boxes[5], boxes[7, 2:], boxes[9, 0] = boxes[1], boxes[1], boxes[7, :2], torch.nan
        classes = laid_out(draw.integers(0, 2, count), torch.int64, layout) if by_class else None
        yield laid_out(boxes, dtype, layout), classes, layout


def upright_ious(boxes):
    (boxes,) = upcast(boxes.detach())
    sides = (boxes[:, None, 2:].minimum(boxes[:, 2:]) - boxes[:, None, :2].maximum(boxes[:, :2])).clamp(min=0)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return sides.prod(2) / (areas[:, None] + areas - sides.prod(2))


def gaussians(boxes):
    """The mean and the covariance of each rotated box's points, which are a third of its corners'."""
    points = torch.tensor([rotated.corners(*box) for box in boxes.tolist()], dtype=torch.float64).view(-1, 4, 2)
    offsets = points - points.mean(1, keepdim=True)
    return torch.cat([points.mean(1), (offsets.mT @ offsets / 12).flatten(1)[:, [0, 3, 1]]], 1)


def probabilistic_ious(rows, guard=1e-7):
    means, covariances = rows[:, :2].double(), rows[:, [2, 4, 4, 3]].double().view(-1, 2, 2)
    apart, both, own = means[:, None] - means, covariances[:, None] + covariances, covariances.det().clamp(min=0)
    across = apart.flip(2) * torch.tensor([1, -1])
    distance = torch.einsum("ijk,ijkl,ijl->ij", across, both, across) / (both.det() + guard) / 4
    distance += (both.det() / (4 * (own[:, None] * own).sqrt() + guard) + guard).log() / 2
    return 1 - (1 - (-distance.clamp(guard, 100)).exp() + guard).sqrt()


def _fast_samples(draw, dtype):
    for index, (boxes, classes, layout) in enumerate(_scenes(draw, dtype)):
        probabilistic = index in (1, 2)
        if probabilistic:
            boxes = laid_out(gaussians(rotated.turned_scene(draw, len(boxes)).abs() + 1), dtype, layout)
        yield boxes, classes, torch.tensor((0.2, 0.5, 0.3, 0.0, 0.5, 0.5)[index], dtype=torch.float64), probabilistic


def _fast_faults(boxes, classes, threshold, probabilistic):
    yield from nms.ranked_faults(boxes, classes, threshold, probabilistic)
    yield wrong_dtype(2, "iou_threshold", threshold.float(), torch.float64)


def fast_nms_mask(boxes, classes, iou_threshold, probabilistic):
    ious = probabilistic_ious(boxes) if probabilistic else upright_ious(boxes)
    return ~((ious.double() > iou_threshold) & nms.better_in_class(len(boxes), classes)).any(0)


def _matrix_samples(draw, dtype):
    for index, (boxes, classes, _) in enumerate(_scenes(draw, dtype)):
        yield boxes, classes, index % 2 == 0, 0.5 + index


def matrix_decay(ious, classes, gaussian, sigma):
    ious = torch.where(nms.better_in_class(len(ious), classes), ious.double().nan_to_num(0), 0)
    if not len(ious):
        return ious.new_empty(0)
    left = (lambda iou: (-(iou**2) / sigma).exp()) if gaussian else (lambda iou: 1 - iou)
    return (left(ious) / left(ious.amax(0))[:, None]).nan_to_num(torch.inf).amin(0)


def matrix_nms_decay(boxes, *options):
    return matrix_decay(upright_ious(boxes), *options).to(boxes.dtype)


def _matrix_faults(*args):
    yield from nms.ranked_faults(*args)
    yield {3: 0.0}, "sigma is 0.0, but must be above 0"


def _soft_samples(draw, dtype):
    for index, (boxes, classes, layout) in enumerate(_scenes(draw, dtype)):
        scores = laid_out((draw.uniform(len(boxes)) * 50).round() / 50, dtype, layout)
        yield boxes, scores, classes, index in (0, 3), 0.3, 0.5, (0.1, 0.05, 0.0)[index % 3]


def soft_nms(boxes, scores, classes, gaussian, iou_threshold, sigma, min_score):
    """The picks in order, and their scores."""
    boxes, scores = upcast(boxes, scores.detach().clone())
    rivals = nms.better_in_class(len(boxes), classes)
    ious = torch.where(rivals | rivals.T, upright_ious(boxes).nan_to_num(0), 0).clamp(min=0)
    factors = (-(ious**2) / sigma).exp() if gaussian else torch.where(ious.double() > iou_threshold, 1 - ious, 1)
    pending, picks = (scores >= min_score).nonzero()[:, 0], []
    while len(pending):
        picks.append(int(pending[scores[pending].argmax()]))
        pending = pending[pending != picks[-1]]
        scores[pending] *= factors[picks[-1], pending]
        pending = pending[scores[pending] >= min_score]
    return torch.tensor(picks, dtype=torch.int64), scores[picks]


def _soft_reference(boxes, scores, *options):
    picks, decayed = soft_nms(boxes, scores, *options)
    return decayed.new_full(scores.shape, -torch.inf).index_put((picks,), decayed).to(scores.dtype)


def _soft_faults(boxes, scores, classes, *_):
    yield wrong_shape(0, "boxes", boxes[:, 1:], "N,4")
    yield wrong_shape(1, "scores", scores[1:], len(boxes))
    yield wrong_dtype(1, "scores", scores.long())
    yield wrong_shape(2, "classes", classes[1:], len(boxes))
    yield {5: -1.0}, "sigma is -1.0, but must be above 0"
    yield {6: -0.5}, "min_score is -0.5, but must be at least 0"


def _mask_samples(draw, _dtype):
    for count, pixels, layout in (5, 70, "contiguous"), (35, 300, "strided"), (3, 64, "offset"), (2, 0, "contiguous"):
        first = draw.integers(0, pixels, count)[:, None]
        yield (laid_out((draw.uniform(count, pixels) > 0.3) & (torch.arange(pixels) >= first), torch.bool, layout),)
    yield (torch.zeros(0, 9, dtype=torch.bool),)


def _mask_faults(masks):
    yield wrong_shape(0, "masks", masks[0], "N,H×W")
    yield wrong_dtype(0, "masks", masks.float(), torch.bool)


OPS = (
    OpInfo("detops::fast_nms_mask", _fast_samples, fast_nms_mask, _fast_faults),
    OpInfo("detops::matrix_nms_decay", _matrix_samples, matrix_nms_decay, _matrix_faults),
    OpInfo("detops::soft_nms_scores", _soft_samples, _soft_reference, _soft_faults),
    OpInfo("detops::mask_intersections", _mask_samples, lambda masks: (masks[:, None] & masks).sum(2), _mask_faults),
)
