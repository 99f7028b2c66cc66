"""The NMS ops on ONNX's ``NonMaxSuppression``.

That operator leaves ties and NaN scores to the runtime, turns an inverted box the right way round, and returns class
after class. So it is given the boxes already ranked, with their ranks for scores and with an empty box in the place of
each that can overlap nothing. Its choice, sorted, is then torchvision's result.
"""

import math
import warnings

from ...decompositions.precision import round_down_to_float32
from .values import DOUBLE, FLOAT, INT64, Value, column, constant, length, onnx_dtype, op, positions, require_constants


def nms(boxes: Value, scores: Value, iou_threshold: float) -> Value:
    return _suppress("nms", boxes, scores, _fixed("nms", iou_threshold))


def batched_nms(boxes: Value, scores: Value, classes: Value, iou_threshold: float) -> Value:
    return _suppress("batched_nms", boxes, scores, _fixed("batched_nms", iou_threshold), classes)


def tunable_nms(boxes: Value, scores: Value, classes: Value, iou_threshold: Value) -> Value:
    return _suppress("tunable_nms", boxes, scores, _computed(iou_threshold), classes)


def nms_padded(boxes: Value, scores: Value, iou_threshold: float, *options: Value) -> tuple[Value, Value]:
    output_size, floor, classes = options
    require_constants("nms_padded", score_threshold=floor)
    dtype = onnx_dtype(scores)
    candidates = None if floor is None else op.Greater(op.Cast(scores, to=dtype), constant(floor, dtype))
    return _padded(output_size, "nms_padded", boxes, scores, _fixed("nms_padded", iou_threshold), classes, candidates)


def masked_nms(boxes: Value, scores: Value, classes: Value, *options: Value) -> tuple[Value, Value]:
    iou_threshold, candidates, output_size = options
    return _padded(output_size, "masked_nms", boxes, scores, _computed(iou_threshold), classes, candidates)


def _padded(output_size: Value, name: str, *arguments: Value) -> tuple[Value, Value]:
    boxes, scores, threshold, classes, candidates = arguments
    size = op.Reshape(op.Cast(output_size, to=INT64), [1])
    keep = _suppress(name, boxes, scores, threshold, classes, candidates, size)
    padded = op.Concat(keep, op.Expand(constant(-1, INT64), size), axis=0)
    return op.Slice(padded, [0], size), op.Min(length(keep), op.Squeeze(size))


def _computed(iou_threshold: Value) -> Value:
    exact, nearest = op.Cast(iou_threshold, to=DOUBLE), op.Cast(iou_threshold, to=FLOAT)
    # This rounds to the next fp32 number down. The exporter would drop a product with a factor so close to 1.
    below = op.Sub(nearest, op.Mul(nearest, constant(2.0**-24, FLOAT)))
    return op.Min(op.Where(op.Greater(op.Cast(nearest, to=DOUBLE), exact), below, nearest), constant([1.0], FLOAT))


def _fixed(name: str, iou_threshold: float) -> Value:
    require_constants(name, iou_threshold=iou_threshold)
    if iou_threshold < 0:
        raise ValueError(f"{name}: iou_threshold is {iou_threshold}, but ONNX's NonMaxSuppression needs at least 0.")
    return constant([round_down_to_float32(iou_threshold) if iou_threshold < 1 else 1.0], FLOAT)


def _suppress(
    name: str,
    boxes: Value,
    scores: Value,
    iou_threshold: Value,
    classes: Value = None,
    candidates: Value = None,
    most_of_a_class: Value = None,
) -> Value:
    if onnx_dtype(boxes, scores) == DOUBLE:
        warnings.warn(f"{name}: ONNX's NonMaxSuppression has no float64, so IoU is computed in float32.", stacklevel=1)

    order = _ranking(scores, candidates)
    merit = op.Unsqueeze(op.Cast(op.Range(length(order), 0, -1), to=FLOAT), [0])
    if classes is not None:
        merit = op.Where(_membership(classes, order), merit, constant(0.0, FLOAT))
    chosen = op.NonMaxSuppression(
        op.Unsqueeze(_proper(op.Gather(op.Cast(boxes, to=FLOAT), order)), [0]),
        op.Unsqueeze(merit, [0]),
        op.Shape(order) if most_of_a_class is None else most_of_a_class,
        iou_threshold,
        constant([0.5], FLOAT),
    )
    ranks = column(chosen, 2)
    return op.Gather(order, ranks if classes is None else op.TopK(ranks, op.Shape(ranks), largest=0)[0])


def _ranking(scores: Value, candidates: Value) -> Value:
    """The indices that take part, NaNs first and then by decreasing score. ``TopK`` gives ties to the lower index."""
    scores = op.Cast(scores, to=onnx_dtype(scores))
    nan = op.IsNaN(scores)
    first, rows = (positions(kind if candidates is None else op.And(kind, candidates)) for kind in (nan, op.Not(nan)))
    return op.Concat(first, op.Gather(rows, op.TopK(op.Gather(scores, rows), op.Shape(rows))[1]), axis=0)


def _proper(boxes: Value) -> Value:
    """Zeros for each box whose area is not positive and finite."""
    sides = op.Sub(op.Slice(boxes, [2], [4], [1]), op.Slice(boxes, [0], [2], [1]))
    width, height, zero = column(sides, 0), column(sides, 1), constant(0.0, FLOAT)
    proper = op.And(
        op.And(op.Greater(width, zero), op.Greater(height, zero)),
        op.Less(op.Mul(width, height), constant(math.inf, FLOAT)),
    )
    return op.Where(op.Unsqueeze(proper, [1]), boxes, zero)


def _membership(classes: Value, order: Value) -> Value:
    """A row for each class that occurs, which is true at the ranks of its boxes."""
    floating = classes.dtype.is_floating_point()
    labels = op.Gather(op.Cast(classes, to=DOUBLE if floating else INT64), order)
    if not floating:
        return op.Equal(op.Unsqueeze(op.Unique(labels)[0], [1]), labels)
    nan = op.IsNaN(labels)
    numbers = op.Unique(op.Gather(labels, positions(op.Not(nan))))[0]
    return op.Concat(op.Equal(op.Unsqueeze(numbers, [1]), labels), op.Unsqueeze(nan, [0]), axis=0)
