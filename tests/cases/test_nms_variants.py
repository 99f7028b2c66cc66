"""Soft-NMS, Matrix NMS and Fast NMS through their public functions."""

import math

import pytest
import torch

from inductor_detops.ops import fast_nms, matrix_nms, soft_nms
from tests.cases.eager_paths import in_cpp, on_a_cpu
from tests.cases.memory import with_peak_memory
from tests.samples import assert_matches
from tests.samples import nms_variants as reference
from tests.samples.draw import Draw

pytestmark = pytest.mark.usefixtures("implementation")
BOXES, SCORES = torch.tensor([[0.0, 0, 2, 1], [1, 0, 3, 1], [9, 9, 10, 10]]), torch.tensor([0.9, 0.8, 0.7])


def crowd(count=1200):
    """Enough for the grid and for threads, with some boxes that cover all of it."""
    draw = Draw(0)
    boxes = draw.around(draw.scattered_boxes(count // 3), 3).float()
    boxes[::200] *= torch.tensor([-9, -9, 9, 9])
    return boxes, draw.scores(count), draw.integers(0, 3, count)


@pytest.mark.parametrize("function", [soft_nms, matrix_nms])
@pytest.mark.parametrize(("method", "decayed"), [("linear", 0.53333), ("gaussian", 0.64059)])
def test_a_decayed_box_falls_behind_an_undisturbed_one(function, method, decayed):
    assert_matches(function(BOXES, SCORES, method=method), (torch.tensor([0, 2, 1]), torch.tensor([0.9, 0.7, decayed])))
    assert function(BOXES, SCORES, method=method, min_score=0.65)[0].tolist() == [0, 2]
    assert function(BOXES, SCORES, method=method, classes=torch.arange(3))[0].tolist() == [0, 1, 2]
    assert_matches(function(BOXES[:0], SCORES[:0], method=method), (torch.arange(0), SCORES[:0]))


def test_soft_nms_is_strict_and_leaves_out_nans():
    halves = torch.tensor([[0.0, 0, 2, 1], [0, 0, 1, 1]])
    assert [soft_nms(halves, torch.ones(2), iou_threshold=t)[1].tolist() for t in (0.5, 0.49)] == [[1, 1], [1, 0.5]]
    assert soft_nms(BOXES, torch.tensor([math.nan, 0.8, -1]))[0].tolist() == [1]


def test_soft_nms_orders_half_precision_scores_before_it_rounds_them():
    keep, scores = soft_nms(BOXES.bfloat16(), torch.tensor([1, 0.8, 0.535]).bfloat16())
    assert keep.tolist() == [0, 2, 1] and scores.dtype == torch.bfloat16 and scores[1] == scores[2]


@on_a_cpu
@pytest.mark.parametrize(("method", "by_class"), [("linear", False), ("gaussian", True)])
def test_soft_nms_picks_in_the_papers_order(method, by_class):
    boxes, scores, classes = crowd()
    classes, scores = classes if by_class else None, (scores * 100).round() / 100
    expected = reference.soft_nms(boxes, scores, classes, method == "gaussian", 0.3, 0.5, 0.05)
    assert 100 < len(expected[0]) < 1100
    assert_matches(soft_nms(boxes, scores, method=method, min_score=0.05, classes=classes), expected)


@on_a_cpu
@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_matrix_nms_of_a_crowd(method):
    boxes, scores, _ = crowd()
    order = scores.argsort(descending=True)
    expected = scores[order] * reference.matrix_nms_decay(boxes[order], None, method == "gaussian", 0.5)
    keep, decayed = matrix_nms(boxes, scores, method=method)
    assert_matches(decayed, expected[order.argsort()][keep])
    assert len(keep) == len(boxes) and (decayed.diff() <= 0).all()


@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_matrix_nms_of_masks_is_that_of_the_boxes_that_they_fill(method):
    draw = Draw(0)
    boxes, scores, classes = draw.boxes(40, 20, 30).round().clamp(0, 20).float(), draw.scores(40), torch.arange(40) % 2
    boxes[2:8:2], (y, x) = boxes[0], (torch.arange(20)[:, None], torch.arange(21))
    masks = torch.stack([(x >= x1) & (y >= y1) & (x < x2) & (y < y2) for x1, y1, x2, y2 in boxes])
    options = {"method": method, "classes": classes, "min_score": 0.1}
    assert_matches(matrix_nms(masks, scores, **options), matrix_nms(boxes, scores, **options))
    assert matrix_nms(masks[:0], scores[:0])[0].tolist() == []


def test_in_matrix_nms_a_nan_score_decays_nothing():
    assert_matches(matrix_nms(BOXES, torch.tensor([math.nan, 0.8, 0.7])), (torch.tensor([1, 2]), SCORES[1:]))


def test_in_fast_nms_a_dropped_box_still_suppresses():
    chain = torch.tensor([[0.0, 0, 3, 1], [1, 0, 4, 1], [2, 0, 5, 1]])
    assert [fast_nms(chain, SCORES, limit).tolist() for limit in (0.4, 0.5)] == [[0], [0, 1, 2]]
    assert fast_nms(chain, SCORES, 0.4, torch.tensor([0, 1, 0])).tolist() == [0, 1, 2]


@on_a_cpu
@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.7])
def test_fast_nms_of_a_crowd(threshold):
    upright, scores, _ = crowd()
    turned, order = Draw(0).turned(upright.double()).float(), scores.argsort(descending=True)
    turned[1::100, 2:4] *= 1e-4  # The guards against zeros make such boxes overlap each other from afar.
    expected = order[reference.fast_nms_mask(upright[order], None, threshold, False)]
    assert torch.equal(fast_nms(upright, scores, threshold), expected)
    if threshold:  # Far apart, this IoU is zero only to rounding.
        expected = order[reference.fast_nms_mask(reference.gaussians(turned[order]), None, threshold, True)]
        assert torch.equal(fast_nms(turned, scores, threshold, probabilistic=True), expected)
        turned[:, 4] = -turned[:, 4].deg2rad()
        assert torch.equal(
            fast_nms(turned, scores, threshold, probabilistic=True, radians=True, clockwise=True), expected
        )


@in_cpp
@pytest.mark.parametrize("function", [soft_nms, matrix_nms, lambda *args: [fast_nms(*args, 0.3)]])
def test_memory_is_linear(function):
    boxes = torch.arange(100_000.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 1.2, 1])
    function(BOXES, SCORES)
    (keep, *_), peak = with_peak_memory(lambda: function(boxes, torch.ones(100_000)))
    assert len(keep) == 100_000 and peak < 1000 * 100_000
