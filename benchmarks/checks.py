"""Whether a candidate's result is right. Each check returns what it saw, or raises ``AssertionError``."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_iou

from inductor_detops.zoo.agreement import compare_detections

_LEAF = 128


def same_tensors(actual: Any, expected: Any) -> str:
    actual, expected = (result if isinstance(result, tuple | list) else (result,) for result in (actual, expected))
    # One part may be all zeros, as is the gradient of a level that has no RoI.
    assert any(t.any() if t.is_floating_point() else t.numel() for t in expected), (
        "eager's result is empty or all zeros"
    )
    for found, wanted in zip(actual, expected, strict=True):
        tolerance = 1e-4 * float(wanted.abs().max()) if wanted.is_floating_point() else 0
        torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)
    return "equal to eager"


def same_picks(actual: Any, expected: Any) -> str:
    """Of soft-NMS, by index: scores that differ by rounding may change places."""
    return same_tensors(*([keep.sort()[0].long(), scores[keep.argsort()]] for keep, scores in (actual, expected)))


def same_form(actual: Tensor, expected: Tensor) -> str:
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{actual.dtype} {list(actual.shape)}"
    return "of eager's shape and dtype"


def same_detections(actual: Any, expected: Any, crops_masks: bool = False) -> str:
    agreement = compare_detections(expected[0], actual[0], crops_masks=crops_masks)
    assert agreement.expected, "eager found nothing"
    assert agreement.agrees, str(agreement)
    return str(agreement)


def _close_pairs(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> list[list[int]]:
    same_class = expected["labels"][:, None] == actual["labels"]
    return ((box_iou(expected["boxes"], actual["boxes"]) > 0.8) & same_class).nonzero().tolist()


def share_found_again(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> float:
    """Of the expected detections, those that have a close one of the same class."""
    return len({first for first, _ in _close_pairs(expected, actual)}) / max(len(expected["boxes"]), 1)


def similar_detections(actual: Any, expected: Any, masks_in_place: bool = False) -> str:
    """For low precision, which changes the order of close scores and so which of the candidates are kept.

    A seeded model's mask is noise, and differs by a fifth once it is pasted a pixel away. Where most boxes move that
    far, ``masks_in_place`` compares only the masks that cover the same pixels.
    """
    share = share_found_again(expected[0], actual[0])
    seen = f"{share:.0%} of the {len(expected[0]['boxes'])} fp32 detections are found again"
    assert share > 0.5, seen
    if "masks" in expected[0]:
        masks = [(expected[0]["masks"][i], actual[0]["masks"][j]) for i, j in _close_pairs(expected[0], actual[0])]
        if masks_in_place:
            masks = [(wanted, found) for wanted, found in masks if torch.equal(wanted > 0, found > 0)]
            seen += f", {len(masks)} on the same pixels"
            assert masks, seen
        error = torch.stack([(found - wanted).abs().sum() / wanted.sum() for wanted, found in masks]).median()
        seen += f", and the median mask is off by {error:.1%}"
        assert error < 0.1, seen
    return seen


def similar_losses(actual: Any, expected: Any) -> str:
    # The two draw different random samples of anchors and proposals. The tests compare without sampling.
    torch.testing.assert_close(actual, expected, rtol=0.25, atol=0)
    return "losses and the gradient's norm within 25% of eager's"


def is_greedy_nms(keep: Tensor, boxes: Tensor, scores: Tensor, threshold: float) -> str:
    """For more boxes than eager can take. The scores must be distinct and the threshold positive.

    Greedy NMS gives the one set that holds a box just if no better member overlaps it. That is checked for each box,
    against the members near it: above an IoU of t, two centres are within (1 - t) / 2t of either box's side.
    """
    assert (scores[keep].diff() < 0).all(), "the indices are not in decreasing order of score"
    is_kept = torch.zeros(len(boxes), dtype=torch.bool).index_fill_(0, keep, True)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    reach = (boxes[:, 2:] - boxes[:, :2]) * (1 - threshold) / (2 * threshold) + 1  # a pixel for rounding
    pending = [(torch.arange(len(boxes)), keep)]
    while pending:
        rows, members = pending.pop()
        low, high = (centres[rows] - reach[rows]).amin(0), (centres[rows] + reach[rows]).amax(0)
        members = members[((centres[members] >= low) & (centres[members] <= high)).all(1)]
        if len(rows) > _LEAF:
            halves = rows[centres[rows, (high - low).argmax()].argsort()].chunk(2)
            pending += [(half, members) for half in halves]
            continue
        overlaps = box_iou(boxes[rows], boxes[members]).double() > threshold
        wrong = rows[(overlaps & (scores[rows, None] < scores[members])).any(1) == is_kept[rows]]
        assert not len(wrong), f"box {int(wrong[0])} is wrongly {'kept' if is_kept[wrong[0]] else 'dropped'}"
    return "the greedy set, box by box"
