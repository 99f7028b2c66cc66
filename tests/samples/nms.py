"""Rows for nms, batched_nms, tunable_nms, nms_padded and masked_nms."""

import itertools

import torch

from .draw import geometry_dtypes, laid_out, other_dtype
from .table import OpInfo, torchvision_op, upcast, wrong_dtype, wrong_shape


def _scenes(draw, dtype):
    """Boxes, scores, classes and an IoU threshold."""
    geometry = geometry_dtypes(dtype)
    for count, threshold, layout, class_dtype, box_dtype in [
        (draw.integer(20, 30), 0.2, "contiguous", torch.int64, next(geometry)),
        (draw.integer(250, 300), 0.5, "strided", torch.int64, next(geometry)),
        (draw.integer(65, 127), 0.0, "offset", torch.int32, next(geometry)),
        (draw.integer(1100, 1300), 0.7, "channels_last", torch.float32, next(geometry)),
        (64, 0.3, "contiguous", torch.uint8, other_dtype(dtype)),
        (1, 0.5, "contiguous", torch.int64, next(geometry)),
        (0, 0.5, "contiguous", torch.int64, next(geometry)),
    ]:
        boxes = draw.boxes(count, 200, 300, overhang=0.1)
        # Half of the boxes nearly repeat another, and scores tie, as in a detector's output.
        boxes[count - count // 2 :] = boxes[: count // 2] + 3 * draw.normal(count // 2, 4)
        scores = (draw.uniform(count) * 100).round() / 100
        classes = draw.integers(0, 4, count)
        yield (
            laid_out(boxes, box_dtype, layout),
            laid_out(scores, dtype, layout),
            laid_out(classes, class_dtype, layout),
            threshold,
        )


def _nms_samples(draw, dtype):
    for boxes, scores, _, threshold in _scenes(draw, dtype):
        yield boxes, scores, threshold


def _tunable_samples(draw, dtype):
    # The kernels are those of the other ops, so one scene does. The pair's IoU in fp32 is just above 0.3.
    (boxes, scores, classes, threshold), *_ = _scenes(draw, dtype)
    yield boxes, scores, classes, torch.tensor(threshold, dtype=dtype)
    pair, ranks = torch.tensor([[0, 0, 10, 1], [0, 0, 3, 1]], dtype=dtype), torch.tensor([2, 1], dtype=dtype)
    for threshold_dtype in (torch.float64, torch.float32):
        yield pair, ranks, None, torch.tensor(0.3, dtype=threshold_dtype)


def _padded_samples(draw, dtype):
    options = [(30, 0.25, True), (20, None, False), (200, None, True), (100, 0.5, False)]
    options += [(0, None, False), (3, 2.0, True), (4, None, False)]
    for (boxes, scores, classes, threshold), (size, floor, by_class) in zip(_scenes(draw, dtype), options, strict=True):
        yield boxes, scores, threshold, size, floor, classes if by_class else None


def _masked_samples(draw, dtype):
    # The kernels are those of the other ops, so the large scenes are left out.
    scenes = [scene for scene in _scenes(draw, dtype) if len(scene[0]) < 200]
    options = [(30, 0.7, True), (8, 0.5, False), (5, 0.0, True), (3, 1.0, True), (4, 1.0, False)]
    for (boxes, scores, classes, threshold), (size, share, by_class) in zip(scenes, options, strict=True):
        candidates, threshold = draw.uniform(len(boxes)) < share, torch.tensor(threshold, dtype=torch.float64)
        if not by_class:
            scores[~candidates], scores[:3] = torch.nan, -torch.inf
        yield boxes, scores, classes if by_class else None, threshold, candidates, size


def nms(boxes, scores, iou_threshold):
    return torchvision_op("nms")(*upcast(boxes.detach(), scores.detach()), iou_threshold)


def batched_nms(boxes, scores, classes, iou_threshold):
    kept, nan = torch.zeros(len(boxes), dtype=torch.bool), classes.isnan()
    for in_class in itertools.chain([nan], (classes == label for label in classes[~nan].unique())):
        members = in_class.nonzero()[:, 0]
        kept[members[nms(boxes[members], scores[members], iou_threshold)]] = True
    order = scores.double().argsort(descending=True, stable=True)
    return order[kept[order]]


def tunable_nms(boxes, scores, classes, iou_threshold):
    return batched_nms(boxes, scores, torch.zeros(len(boxes)) if classes is None else classes, float(iou_threshold))


def nms_padded(boxes, scores, iou_threshold, output_size, score_threshold, classes):
    passes = torch.ones(len(boxes)).bool() if score_threshold is None else upcast(scores)[0] > score_threshold
    return masked_nms(boxes, scores, classes, iou_threshold, passes, output_size)


def masked_nms(boxes, scores, classes, iou_threshold, candidates, output_size):
    chosen, iou_threshold = candidates.nonzero()[:, 0], float(iou_threshold)
    classes = torch.zeros(len(boxes)) if classes is None else classes
    keep = chosen[batched_nms(boxes[chosen], scores[chosen], classes[chosen], iou_threshold)][:output_size]
    return torch.cat([keep, keep.new_full((output_size - len(keep),), -1)]), torch.tensor(len(keep))


def better_in_class(count, classes):
    """Whether each ranked box comes before each other one of its class."""
    labels = torch.zeros(count) if classes is None else classes.double().nan_to_num(1e300)
    return (labels[:, None] == labels).triu(1)


def ranked_faults(boxes, classes, *_):
    yield wrong_shape(0, "boxes", boxes[:, 1:], f"N,{boxes.shape[1]}")
    yield wrong_dtype(0, "boxes", boxes.long())
    yield wrong_shape(1, "classes", classes[1:], len(boxes))


def _faults(boxes, scores, *_):
    count = len(boxes)
    yield wrong_shape(0, "boxes", boxes.new_zeros(count, 5), "N,4")
    yield wrong_shape(0, "boxes", boxes[0], "N,4")
    yield wrong_shape(1, "scores", scores[1:], count)
    yield wrong_shape(1, "scores", scores[:, None], count)
    yield wrong_dtype(0, "boxes", boxes.long())
    yield wrong_dtype(1, "scores", scores.int())


def _batched_faults(boxes, scores, classes, _):
    yield from _faults(boxes, scores)
    yield wrong_shape(2, "classes", classes[1:], len(boxes))


def _tunable_faults(boxes, scores, classes, iou_threshold):
    yield from _batched_faults(boxes, scores, classes, iou_threshold)
    yield wrong_shape(3, "iou_threshold", iou_threshold.repeat(2), "")
    yield wrong_dtype(3, "iou_threshold", iou_threshold.long())


def _padded_faults(boxes, scores, _iou_threshold, _output_size, _score_threshold, classes):
    yield from _faults(boxes, scores)
    yield {3: -1}, "output_size is -1, but must be at least 0"
    yield wrong_shape(5, "classes", classes[1:], len(boxes))


def _masked_faults(boxes, scores, classes, iou_threshold, candidates, _output_size):
    yield from _tunable_faults(boxes, scores, classes, iou_threshold)
    yield wrong_shape(4, "candidates", candidates[1:], len(boxes))
    yield wrong_dtype(4, "candidates", candidates.long(), "torch.bool")
    yield {5: -1}, "output_size is -1, but must be at least 0"


OPS = (
    OpInfo("torchvision::nms", _nms_samples, nms, _faults),
    OpInfo("detops::batched_nms", _scenes, batched_nms, _batched_faults),
    OpInfo("detops::tunable_nms", _tunable_samples, tunable_nms, _tunable_faults),
    OpInfo("detops::nms_padded", _padded_samples, nms_padded, _padded_faults),
    OpInfo("detops::masked_nms", _masked_samples, masked_nms, _masked_faults),
)
