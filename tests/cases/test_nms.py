"""Inputs of the kinds that users of NMS report, with the right answers, on every path."""

import contextlib
import math

import pytest
import torch
import torchvision

from tests.samples import nms as reference
from tests.samples.draw import Draw
from tests.threads import on_threads

HALF = [torch.bfloat16, torch.float16]
BOX, FAR_BOX = (0, 0, 10, 10), (100, 100, 110, 110)


def nms(boxes, scores, iou_threshold):
    return torchvision.ops.nms(boxes, scores, iou_threshold)


def batched_nms(boxes, scores, classes):
    return torchvision.ops.batched_nms(boxes, scores, classes, 0.5)


def best_hundred(boxes, scores):
    return torchvision.ops.nms(boxes, scores, 0.5)[:100]


def ranked(boxes, dtype=torch.float32):
    """The boxes as a tensor, and scores that decrease along the list."""
    boxes = torch.tensor(boxes, dtype=dtype).reshape(-1, 4).clone()
    return boxes, torch.linspace(0.9, 0.1, len(boxes), dtype=dtype)


def kept(path, boxes, iou_threshold=0.5, scores=None, dtype=torch.float32):
    boxes, decreasing = ranked(boxes, dtype)
    keep = path.run(nms, boxes, decreasing if scores is None else torch.tensor(scores), iou_threshold, dynamic=True)
    assert keep.dtype == torch.int64
    return keep.tolist()


def kept_by_class(path, boxes, classes, dtype=torch.float32):
    return path.run(batched_nms, *ranked(boxes, dtype), torch.tensor(classes), dynamic=True).tolist()


def crowd(count=300):
    """Overlapping boxes, large enough that their areas overflow fp16 and their corners round in bf16."""
    draw = Draw(0)
    return draw.boxes(count, 800, 1216).float(), draw.uniform(count).float()


def test_few_survivors(path):
    assert [kept(path, [BOX] * count) for count in (2, 0, 1, 2)] == [[0], [], [0], [0]]


def test_slice_of_a_result(path):
    for survivors in (3, 300):
        boxes, scores = ranked([(20 * i, 0, 20 * i + 10, 10) for i in range(survivors)] * 2)
        assert path.run(best_hundred, boxes, scores, dynamic=True).tolist() == list(range(min(survivors, 100)))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_half_precision(path, dtype, autocast):
    boxes, scores = (tensor.to(dtype) for tensor in crowd())
    expected = reference.nms(boxes, scores, 0.5)
    assert 1 < len(expected) < len(boxes)
    with torch.autocast("cpu", dtype, enabled=autocast):
        assert torch.equal(path.run(nms, boxes, scores, 0.5, dynamic=True), expected)


@pytest.mark.parametrize("narrow", ["boxes", "scores"])
@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_mixed_dtypes(path, dtype, narrow):
    boxes, scores = crowd()
    boxes, scores = (boxes.to(dtype), scores) if narrow == "boxes" else (boxes, scores.to(dtype))
    assert torch.equal(path.run(nms, boxes, scores, 0.5, dynamic=True), reference.nms(boxes, scores, 0.5))


@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_class_offset(path, dtype):
    assert kept_by_class(path, [(900, 900, 1000, 1000)] * 2, [79, 79], dtype) == [0]


def test_negative_corner(path):
    assert kept_by_class(path, [BOX, (-11, -11, -1, -1)], [0, 1]) == [0, 1]


def test_floating_classes_are_compared_by_value_and_nan_is_one_class(path):
    assert kept_by_class(path, [BOX] * 7, [0.0, -0.0, 0.5, math.nan, math.inf, math.nan, math.inf]) == [0, 2, 3, 4]


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, [0]), (torch.float64, [0, 1])], ids=["fp32", "fp64"])
def test_at_the_threshold(path, dtype, expected):
    assert kept(path, [(0, 0, 3, 1), (2, 0, 5, 1)], 0.2, dtype=dtype) == expected


@pytest.mark.parametrize("threads", [1, 2])
def test_equal_scores(path, threads):
    boxes = [(20 * i, 0, 20 * i + 10, 10) for i in range(1500)] * 2
    with on_threads(threads):
        assert kept(path, boxes, scores=[0.5] * len(boxes)) == list(range(1500))
        assert kept(path, [BOX, BOX], scores=[-0.0, 0.0]) == [0]


@pytest.mark.parametrize("box", [(5, 5, 5, 5), (10, 10, 0, 0)])
def test_zero_area(path, box):
    assert kept(path, [box, box]) == [0, 1]


@pytest.mark.parametrize(("iou_threshold", "expected"), [(0.0, [0, 1]), (-0.1, [0])])
def test_disjoint_boxes(path, iou_threshold, expected):
    assert kept(path, [BOX, FAR_BOX], iou_threshold) == expected


@pytest.mark.parametrize("nan", [math.nan, -math.nan], ids=["nan", "negative nan"])
def test_odd_scores(path, nan):
    assert kept(path, [BOX, FAR_BOX, BOX], scores=[math.inf, 0.5, nan]) == [2, 1]
    assert kept(path, [FAR_BOX, BOX, FAR_BOX], scores=[-math.inf, 0.5, -math.inf]) == [1, 0]


@pytest.mark.parametrize("corner", range(4))
def test_nan_corner(path, corner):
    boxes, scores = crowd()
    classes = torch.arange(len(boxes)) % 3
    expected = reference.batched_nms(boxes[:-1], scores[:-1], classes[:-1], 0.5)
    assert len(expected) < len(boxes) - 1
    boxes[-1, corner], scores[-1] = math.nan, 2
    assert path.run(batched_nms, boxes, scores, classes, dynamic=True).tolist() == [len(boxes) - 1, *expected.tolist()]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_gradient_mode(path, mode):
    boxes, scores = (tensor.requires_grad_() for tensor in crowd())
    with mode():
        keep = path.run(nms, boxes, scores, 0.5, dynamic=True)
    assert torch.equal(keep, reference.nms(boxes, scores, 0.5))


@pytest.mark.parametrize(
    ("boxes", "scores", "message"),
    [
        ((3, 5), (3,), r"boxes has shape \[3,5\], but \[N,4\] was expected"),
        ((3, 4), (2,), r"scores has shape \[2\], but \[3\] was expected"),
    ],
)
def test_wrong_shapes(path, boxes, scores, message):
    with pytest.raises(RuntimeError, match=message):
        path.run(nms, torch.zeros(boxes), torch.zeros(scores), 0.5)
    with pytest.raises(RuntimeError, match=message):
        path.run(batched_nms, torch.zeros(boxes), torch.zeros(scores), torch.zeros(3, dtype=torch.int64))
