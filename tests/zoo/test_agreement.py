import pytest
import torch
from torchvision.models.detection.roi_heads import paste_masks_in_image

from inductor_detops.zoo.agreement import compare_detections

PREDICTED = torch.rand(3, 1, 28, 28, generator=torch.Generator().manual_seed(0))
# Grown by 30/28, the first box starts at exactly x = 10.
BOXES = torch.tensor([[12.0, 8.5, 68.0, 70.2], [30.3, 30.3, 90.1, 60.7], [5.5, 40.5, 25.2, 77.7]])


def _detections(boxes=BOXES, predicted=PREDICTED, **changes):
    return {
        "boxes": boxes,
        "scores": torch.tensor([0.9, 0.8, 0.7]),
        "labels": torch.tensor([1, 2, 1]),
        "masks": paste_masks_in_image(predicted, boxes, (80, 100)),
        "keypoints": torch.ones(3, 2, 3),
        **changes,
    }


def _nudged():
    boxes = BOXES.clone()
    boxes[0, 0] -= 1e-4
    return boxes


def test_order_does_not_matter():
    agreement = compare_detections(_detections(), {key: value.flip(0) for key, value in _detections().items()})
    assert agreement.agrees
    assert str(agreement).startswith("agrees: 3 of 3 detections match, boxes within 0.0e+00 px")


def test_nothing_found_agrees_only_with_nothing():
    empty = {key: value[:0] for key, value in _detections().items()}
    assert compare_detections(empty, empty).agrees
    assert compare_detections(empty, _detections()).unmatched == 3
    assert not compare_detections(empty, {**empty, "masks": torch.zeros(0, 1, 28, 28)}).agrees


@pytest.mark.parametrize(
    "change",
    [
        {"boxes": BOXES + 0.11},
        {"scores": torch.tensor([0.9, 0.8, 0.702])},
        {"scores": torch.tensor([0.9, 0.8, torch.nan])},
        {"labels": torch.tensor([1, 2, 2])},
        {"labels": torch.tensor([1, 2, 1], dtype=torch.int32)},
        {"predicted": PREDICTED + 0.002},
        {"predicted": PREDICTED.index_fill(0, torch.tensor([2]), torch.nan)},
        {"keypoints": torch.full((3, 2, 3), 1.2)},
        {"extra": torch.ones(3)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_kind_of_difference_is_caught(change):
    agreement = compare_detections(_detections(), _detections(**change))
    assert not agreement.agrees
    assert str(agreement).startswith("DIFFERS")


def test_one_detection_cannot_partner_two():
    twice = {key: value[[0, 0, 1]] for key, value in _detections().items()}
    assert compare_detections(twice, _detections()).unmatched == 2


def test_a_mask_moved_by_truncation_agrees():
    expected, actual = _detections(), _detections(_nudged())
    assert (expected["masks"] - actual["masks"]).abs().max() > 0.3
    agreement = compare_detections(expected, actual)
    assert agreement.agrees and agreement.mask_error < 1e-4


def test_truncation_excuses_nothing_else():
    brighter, one_cell = PREDICTED.clone(), PREDICTED.clone()
    brighter[0] += 0.002
    moved_masks = _detections(_nudged())["masks"]
    assert not compare_detections(_detections(), _detections(masks=moved_masks)).agrees
    assert not compare_detections(_detections(), _detections(_nudged(), brighter)).agrees
    one_cell[0, 0, 9, 9] += 0.01
    assert not compare_detections(_detections(), _detections(_nudged(), one_cell)).agrees


def test_an_output_of_the_models_own_is_compared_too():
    expected = _detections(depth=torch.tensor([100.0, 200, 300]))
    assert compare_detections(expected, _detections(depth=expected["depth"] + 0.1)).agrees
    agreement = compare_detections(expected, _detections(depth=expected["depth"] + 1))
    assert not agreement.agrees and "depth differs by 1.0e+00" in str(agreement)


@pytest.mark.parametrize(("left", "blank", "agrees"), [(3.001, 3, True), (3.001, 4, False), (2.999, 3, False)])
def test_a_cropped_mask_may_lose_only_the_column_that_its_box_has_crossed(left, blank, agrees):
    def found(left, masks):
        return {
            "boxes": torch.tensor([[left, 0, 40, 50]]),
            "scores": torch.ones(1),
            "labels": torch.ones(1),
            "masks": masks,
        }

    full = torch.ones(1, 1, 50, 40, dtype=torch.bool)
    pair = found(3.0, full), found(left, full & (torch.arange(40) != blank))
    assert compare_detections(*pair, crops_masks=True).agrees == agrees
    assert not compare_detections(*pair).agrees


def test_binary_masks_may_differ_in_two_pixels_and_a_thousandth():
    found = {"boxes": torch.tensor([[0.0, 0, 50, 50]]), "scores": torch.ones(1), "labels": torch.ones(1).long()}
    full = torch.ones(1, 1, 50, 40, dtype=torch.bool)
    for flipped, agrees in (4, True), (5, False):
        other = (torch.arange(2000) >= flipped).view_as(full)
        assert compare_detections({**found, "masks": full}, {**found, "masks": other}).agrees == agrees
