"""The NMS ops on ONNX's ``NonMaxSuppression``.

That operator leaves ties and NaN scores to the runtime, turns an inverted box the right way round, and returns class
after class. So it is given the boxes already ranked, with their ranks for scores and with an empty box in the place of
each that can overlap nothing. Its choice, sorted, is then torchvision's result.

TensorRT has no ``Unique``, and its ``TopK`` gives fewer results than its NMS takes boxes. So a sort is two ``TopK``s.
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
        _exclusive(iou_threshold, order),
        constant([0.5], FLOAT),
    )
    ranks = column(chosen, 2)
    return op.Gather(order, ranks if classes is None else positions(_marks(ranks, order)))


def _exclusive(threshold: Value, order: Value) -> Value:
    """OpenVINO suppresses a box whose IoU equals the threshold. A runtime that does so gets the next number up."""
    pair, merit = constant([[[0.0, 0.0, 2.0, 1.0], [0.0, 0.0, 1.0, 1.0]]], FLOAT), constant([[[2.0, 1.0]]], FLOAT)
    # With constants alone, the exporter would work out the answer itself.
    chosen = op.NonMaxSuppression(pair, merit, op.Add(op.Shape(order), 2), constant([0.5], FLOAT))
    above = op.Max(op.Add(threshold, op.Mul(threshold, constant(0.75 * 2.0**-23, FLOAT))), constant(2.0**-126, FLOAT))
    return op.Where(op.Equal(op.ReduceMax(chosen, keepdims=0), 1), threshold, above)


def _marks(indices: Value, vector: Value) -> Value:
    """For each place of ``vector``, whether it is among ``indices``."""
    zeros, ones = (op.Expand(constant(bit, FLOAT), op.Shape(like)) for bit, like in ((0.0, vector), (1.0, indices)))
    return op.Greater(op.ScatterElements(zeros, indices, ones), constant(0.0, FLOAT))


def _descending(keys: Value) -> Value:
    """Indices that sort numbers: the larger half, then the rest."""
    larger = op.TopK(keys, op.Div(op.Add(op.Shape(keys), 1), 2))[1]
    rest = positions(op.Not(_marks(larger, keys)))
    return op.Concat(larger, op.Gather(rest, op.TopK(op.Gather(keys, rest), op.Shape(rest))[1]), axis=0)


def _repeats(ordered: Value, step: int) -> Value:
    """Whether each value equals the one before it, or with a ``step`` of 1 the one after it."""
    place = op.Range(0, length(ordered), 1)
    beside = op.Min(op.Max(op.Add(place, step), 0), op.Sub(length(ordered), 1))
    return op.And(op.Equal(ordered, op.Gather(ordered, beside)), op.Not(op.Equal(place, beside)))


def _stably_descending(keys: Value) -> Value:
    """``TopK`` should give ties to the lower index, but OpenVINO's does not. So each run of them is sorted again."""
    order = _descending(keys)
    ordered = op.Gather(keys, order)
    follows = _repeats(ordered, -1)
    places = positions(op.Or(follows, _repeats(ordered, 1)))
    runs = op.Cast(op.CumSum(op.Cast(op.Not(op.Gather(follows, places)), to=FLOAT), 0), to=INT64)
    tied = op.Gather(order, places)
    again = _descending(op.Neg(op.Add(op.Mul(runs, length(keys)), tied)))
    return op.ScatterElements(order, places, op.Gather(tied, again))


def _distinct(values: Value) -> Value:
    ordered = op.Gather(values, _descending(values))
    return op.Gather(ordered, positions(op.Not(_repeats(ordered, -1))))


def _ranking(scores: Value, candidates: Value) -> Value:
    """The indices that take part, NaNs first and then by decreasing score."""
    scores = op.Cast(scores, to=onnx_dtype(scores))
    nan = op.IsNaN(scores)
    first, rows = (positions(kind if candidates is None else op.And(kind, candidates)) for kind in (nan, op.Not(nan)))
    return op.Concat(first, op.Gather(rows, _stably_descending(op.Gather(scores, rows))), axis=0)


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
        return op.Equal(op.Unsqueeze(_distinct(labels), [1]), labels)
    nan = op.IsNaN(labels)
    numbers = _distinct(op.Gather(labels, positions(op.Not(nan))))
    return op.Concat(op.Equal(op.Unsqueeze(numbers, [1]), labels), op.Unsqueeze(nan, [0]), axis=0)
