"""Scenes that take the portable NMS through many steps, against torchvision."""

import pytest
import torch

from inductor_detops.decompositions import nms, nms_blocks
from tests.samples import nms as reference
from tests.samples.draw import Draw


def chain(count):
    """Each box suppresses the next one alone, so its fate depends on all before it."""
    left = 4.0 * torch.arange(count)[:, None] * torch.tensor([1, 0])
    return torch.cat([left, left + 20], 1), torch.ones(count)


def crowd(count):
    draw = Draw(0)
    return draw.boxes(count, 200, 300).float(), (draw.uniform(count) * 50).round().float()


CLASSES = {
    "one": lambda index: index * 0,
    "each its own": lambda index: -index,
    "one large and many small": lambda index: torch.where(index % 3 > 0, 7, index // 9),
    "boolean": lambda index: index % 200 < 129,
}


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize("scene", [chain, crowd])
def test_classes_of_any_size(scene, classes):
    arguments = *scene(600), CLASSES[classes](torch.arange(600)), 0.5
    assert torch.equal(nms.batched_nms(*arguments), reference.batched_nms(*arguments))
    for size in (1, 90, 400):
        padded = *arguments[:2], 0.5, size, None, arguments[2]
        torch.testing.assert_close(nms.nms_padded(*padded), reference.nms_padded(*padded))


def test_classes_take_their_steps_together_and_a_limit_ends_them(monkeypatch):
    steps, step = [], nms_blocks._step
    monkeypatch.setattr(nms_blocks, "_step", lambda *given: steps.append(int(given[0].sum())) or step(*given))
    boxes, scores = chain(4000)
    assert len(nms.batched_nms(boxes, scores, torch.arange(4000) % 200, 0.5)) == 4000
    assert steps == [4000]
    steps.clear()
    assert nms.nms_padded(boxes, scores, 0.5, 3, None, None)[0].tolist() == [0, 2, 4]
    assert steps == [4000, 3998, 3996]
