"""The IoU and the NMS of rotated boxes: known answers, exact polygons and properties."""

import itertools
import math

import pytest
import torch
import torchvision
from torchvision.ops import box_convert

from inductor_detops.ops import box_iou_rotated, nms_padded, nms_rotated, nms_rotated_padded
from tests.cases.eager_paths import in_cpp, on_a_cpu
from tests.cases.exact import exact_iou
from tests.samples import assert_matches, rotated
from tests.samples.draw import Draw

pytestmark = pytest.mark.usefixtures("implementation")
KNOWN = [
    ((0, 0, 2, 2, 0), (0, 0, 2, 2, 45), 0.70711),
    ((0, 0, 4, 2, 0), (0, 0, 4, 2, 90), 0.33333),
    ((3, -3, 2, 2, 0), (0, 0, 10, 2, 45), 0.15526),
    ((3, -3, 2, 2, 0), (0, 0, 10, 2, -45), 0),
    ((0, 0, 2, 2, 0), (2, 0, 2, 2, 0), 0),
    ((0, 0, 4, 2, 30), (1, 0, 4, 2, 30), 0.41605),
    ((1e6, 1e6, 4, 2, 30), (1e6 + 1, 1e6, 4, 2, 30), 0.41605),
]


def pairs(count, seed=0):
    """Most overlap. Sides are from 0.3 to 300."""
    draw = Draw(seed)
    first = torch.cat(
        [draw.uniform(count, 2) * 1000, 0.3 * 1000 ** draw.uniform(count, 2), draw.normal(count, 1) * 200], 1
    )
    spread = torch.cat([first[:, 2:4].amin(1, keepdim=True).expand(-1, 2), first[:, 2:4] / 8, first[:, 4:] / 4], 1)
    return first.float(), (first + spread * draw.normal(count, 5) * draw.uniform(count, 1) ** 3).float()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), torch.as_tensor(expected).double().expand_as(actual), rtol=0, atol=1e-4)


def test_known_overlaps_in_each_convention():
    first, second, expected = (torch.tensor(column, dtype=torch.float32) for column in zip(*KNOWN, strict=True))
    assert_close(found := box_iou_rotated(first, second, aligned=True), expected)
    assert torch.equal(found == 0, expected == 0)
    assert_close(box_iou_rotated(first, second).diagonal(), expected)
    for radians, clockwise in (True, True), (True, False), (False, True):
        unit = torch.tensor([1, 1, 1, 1, (math.pi / 180 if radians else 1) * (-1 if clockwise else 1)])
        assert_close(box_iou_rotated(first * unit, second * unit, True, radians=radians, clockwise=clockwise), expected)


def test_ten_thousand_pairs_against_exact_polygons_either_way_round():
    first, second = pairs(10_000)
    expected = exact_iou(first, second)
    assert (expected > 0.1).sum() > 5000 and (expected == 0).sum() > 10
    assert_close(box_iou_rotated(first, second, True), expected)
    assert_close(box_iou_rotated(second, first, True), expected)


def test_the_same_box_however_it_is_written():
    boxes = (pairs(500)[0] * 64).round() / 64  # So that adding a turn is exact.
    boxes[:, 2:4] += 1 / 64
    boxes[:2, 2:4] = torch.tensor([[4096, 1 / 64], [1e-20, 3e-20]])
    swapped = boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, 90])
    for other in boxes, swapped, *(boxes + torch.tensor([0, 0, 0, 0, turn]) for turn in (180, 360, -720)):
        assert_close(box_iou_rotated(boxes, other, True), 1)


def test_a_box_that_is_moved_by_a_few_ulps():
    boxes = pairs(2000)[0]
    steps = Draw(1).integers(-3, 4, boxes.numel()).view_as(boxes).int()
    moved = (boxes.view(torch.int32) + steps).view(torch.float32)
    assert_close(found := box_iou_rotated(boxes, moved, True), exact_iou(boxes, moved))
    assert found.min() > 0.99


def test_any_finite_boxes_give_a_share_and_a_finite_gradient():
    sides = [0, 1e-44, 1e-30, 1, 1e20, 3e38, -1]
    boxes = torch.tensor(
        list(itertools.product([0, 3e38], [0.5], sides, sides[::2], [0, 30, 3e38])), requires_grad=True
    )
    found = box_iou_rotated(boxes, boxes)
    assert ((found >= 0) & (found <= 1)).all() and found.max() > 0.999
    assert torch.autograd.grad(found.sum(), boxes)[0].isfinite().all()


@pytest.mark.parametrize("flaw", [math.nan, math.inf])
def test_a_box_that_is_not_finite_spoils_only_its_own_results(flaw):
    boxes = torch.tensor([0.0, 0, 4, 2, 30]).repeat(7, 1)
    boxes[:5].diagonal().fill_(flaw)
    boxes[6, 0] = 1
    found = box_iou_rotated(boxes.requires_grad_(), boxes[6:])
    assert found[:5].isnan().all()
    assert_close(found[5], 0.41605)
    (grad,) = torch.autograd.grad(found, boxes, torch.ones_like(found))
    assert not grad[:5].any() and grad[5:].isfinite().all() and grad[5].any()
    assert nms_rotated(boxes, -torch.arange(7.0), 0.4).tolist() == [0, 1, 2, 3, 4, 5]


@in_cpp
@pytest.mark.parametrize(("dtype", "scale"), [(torch.half, 32768), (torch.float, math.inf), (torch.float, math.nan)])
def test_a_gradient_that_overflows_shows_it_to_a_loss_scaler(dtype, scale):
    box, target = torch.tensor([[[0.5, 0.5, 0.05, 0.03, 10]], [[0.51, 0.5, 0.05, 0.04, 20]]], dtype=dtype)
    found = box_iou_rotated(box.requires_grad_(), target, aligned=True)
    assert not torch.autograd.grad(found, box, torch.full_like(found, scale))[0].isfinite().all()


@in_cpp
def test_descending_the_gradient_finds_the_box():
    target, box = torch.tensor([[0.0, 0, 8, 3, 30]]), torch.tensor([[1.0, 1, 5, 5, 0]], requires_grad=True)
    optimiser = torch.optim.Rprop([box], lr=0.1)
    for _ in range(150):
        optimiser.zero_grad()
        (1 - box_iou_rotated(box, target, aligned=True)).sum().backward()
        optimiser.step()
    assert box_iou_rotated(box, target) > 0.98


def test_at_angle_0_they_are_the_upright_ops():
    draw = Draw(0)
    upright, scores, classes = draw.boxes(70, 40, 40).round().float(), draw.scores(70), draw.integers(0, 2, 70)
    upright[:, 2:] += 1
    boxes = torch.nn.functional.pad(box_convert(upright, "xyxy", "cxcywh"), (0, 1))
    assert_matches(box_iou_rotated(boxes, boxes), torchvision.ops.box_iou(upright, upright))
    for threshold in (0.0, 0.31):
        assert torch.equal(nms_rotated(boxes, scores, threshold), torchvision.ops.nms(upright, scores, threshold))
    for size in (0, 5, 70):
        options = {"output_size": size, "score_threshold": 0.2, "classes": classes}
        assert_matches(nms_rotated_padded(boxes, scores, 0.31, **options), nms_padded(upright, scores, 0.31, **options))


def test_nms_is_strict_and_ranks_as_the_upright_one_does():
    boxes = torch.tensor([[0.0, 0, 4, 2, 0], [0, 0, 2, 2, 90]])
    assert [nms_rotated(boxes, torch.ones(2), limit).tolist() for limit in (0.5, 0.49)] == [[0, 1], [0]]
    assert nms_rotated(boxes, torch.tensor([1, math.nan]), 0.4).tolist() == [1]
    assert nms_rotated(boxes, torch.ones(2), 0.4, torch.tensor([3, 4])).tolist() == [0, 1]
    assert nms_rotated(boxes[:0], torch.ones(0), 0.4).tolist() == []


@on_a_cpu
@pytest.mark.parametrize("threshold", [0.0, 0.3])
def test_nms_with_boxes_of_every_scale(threshold):
    """Some cover the whole grid, and some are far outside it."""
    draw = Draw(0)
    boxes = draw.turned(draw.around(draw.scattered_boxes(400), 3)).float()
    boxes[:, 2:4] /= 4
    boxes[1000::50, 2:4] *= 60
    boxes[5::100, :4] *= 1e-12
    boxes[7::300, :4] = torch.tensor([1e25, 1e25, 1e22, 1e21])
    expected = rotated.nms_rotated_mask(boxes, None, threshold).nonzero()[:, 0]
    assert 100 < len(expected) < 1000
    assert torch.equal(nms_rotated(boxes, -torch.arange(1200.0), threshold), expected)


@in_cpp
@pytest.mark.parametrize("threshold", [0.05, 0.3, 0.5, 0.7, 0.9, 0.99])
def test_nms_finds_every_pair_that_is_just_above_the_threshold(threshold):
    """Each box, however thin or turned, has a partner that is shifted along one of its sides, or lies at one end."""
    draw = Draw(0)
    first, _ = pairs(3000)
    first[:, :2], first[::3, 4] = first[:, :2] * 30, 0
    second, rows, side = first.clone(), torch.arange(3000), draw.integers(2, 4, 3000)
    iou, is_inside = (threshold * (1 + 0.004 * draw.normal(3000))).float(), rows % 2 == 0
    shift = first[rows, side] * torch.where(is_inside, (1 - iou) / 2, (1 - iou) / (1 + iou))
    angle = (first[:, 4] - 90 * (side - 2)).deg2rad()
    second[:, :2] += shift[:, None] * torch.stack([angle.cos(), -angle.sin()], 1)
    second[rows, side] *= torch.where(is_inside, iou, 1)
    boxes, kept = torch.cat([first, second]), torch.ones(6000, dtype=torch.bool)
    for index, overlaps in enumerate(box_iou_rotated(boxes.double(), boxes.double()) > threshold):
        kept[index + 1 :] &= ~(overlaps[index + 1 :] & kept[index])
    assert 4000 < kept.sum() < 5000
    assert torch.equal(nms_rotated(boxes.double(), -torch.arange(6000.0), threshold), kept.nonzero()[:, 0])


@in_cpp
def test_nms_of_400000_boxes():
    place = torch.arange(400_000) // 2
    boxes = torch.stack([place % 500 * 9, place // 500 * 9, *torch.tensor([[6], [4]]).expand(2, 400_000), place], 1)
    assert torch.equal(nms_rotated(boxes.float(), torch.ones(400_000), 0.5), torch.arange(0, 400_000, 2))
