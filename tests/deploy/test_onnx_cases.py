"""The reported cases of NMS under ONNX Runtime, each from a model that takes any number of boxes."""

import math

import pytest
import torch

import inductor_detops
from inductor_detops.ops import nms_padded
from tests.cases import test_nms as cases
from tests.deploy.onnx_runtime import Call, operators, translate
from tests.samples import nms as reference

pytestmark = pytest.mark.onnx

# NonMaxSuppression has no float64 and no negative threshold, and wrong shapes never get as far as a model.
LEFT_OUT = ("test_at_the_threshold", "test_disjoint_boxes", "test_wrong_shapes")
globals().update(
    (name, test) for name, test in vars(cases).items() if name.startswith("test_") and name not in LEFT_OUT
)


class Translated:
    def __init__(self):
        self._programs = {}

    def run(self, function, *args, dynamic):
        call = Call(function, *args)
        key = (function, *(getattr(argument, "dtype", argument) for argument in args))
        if key not in self._programs:
            examples = tuple(tensor.new_zeros(7, *tensor.shape[1:]) for tensor in call.tensors)
            sizes = tuple({0: torch.export.Dim.DYNAMIC} for _ in examples)
            self._programs[key] = translate(call, examples, dynamic_shapes=(sizes,))
            assert "NonMaxSuppression" in operators(self._programs[key])
        results = self._programs[key](*call.tensors)
        return results[0] if len(results) == 1 else results


@pytest.fixture(scope="module")
def path():
    with inductor_detops.enable():
        yield Translated()


def test_at_the_threshold(path):
    assert cases.kept(path, [(0, 0, 3, 1), (2, 0, 5, 1)], 0.2) == [0]
    assert cases.kept(path, [(0, 0, 2, 1), (0, 0, 1, 1)], 0.5) == [0, 1]


def test_thresholds_at_the_ends_of_the_range(path):
    assert cases.kept(path, [cases.BOX, cases.FAR_BOX, (9, 9, 20, 20)], 0.0) == [0, 1]
    assert cases.kept(path, [cases.BOX] * 2, 1.5) == [0, 1]


@pytest.mark.parametrize("box", [(10, 0, 0, 10), (10, 10, 0, 0), (0, 0, math.inf, 10), (0, math.nan, 10, 10)])
def test_an_improper_box_neither_suppresses_nor_is_suppressed(path, box):
    assert cases.kept(path, [box, cases.BOX, box, cases.BOX]) == [0, 1, 2]


def best_ten(boxes, scores, classes):
    return nms_padded(boxes, scores, 0.5, output_size=10, score_threshold=0.5, classes=classes)


@pytest.mark.parametrize("count", [0, 1, 9, 300])
def test_nms_padded(path, count):
    boxes, scores = cases.crowd(count)
    scores[2:3] = math.nan
    classes = torch.arange(count) % 3
    expected = reference.nms_padded(boxes, scores, 0.5, 10, 0.5, classes)
    torch.testing.assert_close(path.run(best_ten, boxes, scores, classes, dynamic=True), expected)
