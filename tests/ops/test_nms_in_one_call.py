"""The fallback of ``batched_nms`` as it runs on CUDA, where each call of torchvision's kernel is a wait."""

import math

import pytest
import torch

from inductor_detops.decompositions import nms_by_class
from inductor_detops.ops.inputs import SMALL, Scene
from tests.samples import assert_matches
from tests.samples.nms import batched_nms


@pytest.fixture(autouse=True)
def _as_on_cuda(monkeypatch):
    monkeypatch.setattr(nms_by_class, "ONE_CALL_ON", ("cpu",))


def calls(*args):
    with torch.autograd.profiler.profile() as profile:
        keep = torch.ops.detops.batched_nms(*args)
    assert_matches(keep, batched_nms(*args))
    return sum(event.name == "torchvision::nms" for event in profile.function_events)


@pytest.mark.parametrize(
    "relabel",
    [lambda c: c, lambda c: c * 2**40 - 5, lambda c: torch.where(c == 3, math.nan, c / 64), lambda c: c > 9],
    ids=["plain", "far apart", "fractions and NaN", "booleans"],
)
def test_all_classes_take_one_call(relabel):
    boxes, scores, classes = Scene(SMALL).candidates()
    assert calls(boxes - 300, (scores * 50).round(), relabel(classes), 0.5) == 1


def test_the_shift_rounds_no_corner():
    boxes = torch.tensor([[0, 0, 1e6, 1e6], [0, 0, 0.01, 0.01], [0, 0, 0.01, 0.009], [0, 0, 0.01, 0.004]])
    assert calls(boxes, -torch.arange(4.0), torch.tensor([0, 79, 79, 79]), 0.5) == 1


@pytest.mark.parametrize(("corner", "threshold"), [(math.nan, 0.5), (math.inf, 0.5), (1e30, 0.5), (0, -0.1)])
def test_what_no_shift_can_separate_goes_class_by_class(corner, threshold):
    boxes, scores, classes = Scene(SMALL).candidates()
    boxes[7, 2] = corner
    assert calls(boxes, scores, classes, threshold) == SMALL.classes


@pytest.mark.parametrize("hundredths", [20, 30, 45, 50, 55, 60, 65, 70])
def test_an_exact_tie_is_decided_as_on_the_cpu(hundredths, monkeypatch):
    boxes, kernel = torch.tensor([[0, 0, 100.0, 10], [0, 0, hundredths, 10]]), torch.ops.torchvision.nms
    args = boxes, torch.tensor([2.0, 1.0]), torch.tensor([3, 3]), hundredths / 100
    expected = batched_nms(*args)
    monkeypatch.setattr(torch.ops.torchvision, "nms", lambda b, s, iou: kernel(b, s, float(torch.tensor(iou))))
    assert_matches(nms_by_class.batched_nms(*args), expected)
