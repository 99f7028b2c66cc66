"""Three detectors, each exported once for up to seven images, in each format."""

import functools

import pytest
import torch

import inductor_detops
from tests import detectors
from tests.deploy.alone import blank
from tests.deploy.batches import GREY, as_batch, as_tensors, assert_flat_as_eager, in_eager, run_as, small_yolo
from tests.detectors import photograph

PICTURES = [
    ("astronaut", (100, 130)),
    ("chelsea", (150, 90)),
    ("coffee", (64, 65)),
    ("rocket", (60, 200)),
    ("astronaut", (133, 133)),
    ("coffee", (201, 57)),
]
# Score threshold, IoU threshold and most detections.
MODELS = {
    "yolo": (small_yolo, [(0.1, 0.5, 40), (0.2, 0.2, 100), (0.15, 0.8, 6)]),
    "retinanet": (detectors.small_retinanet, [(0.05, 0.5, 40), (0.1, 0.2, 100), (0.08, 0.8, 6)]),
    "mask_rcnn": (detectors.small_mask_rcnn, [(0.3, 0.5, 40), (0.4, 0.2, 100), (0.35, 0.8, 6)]),
}


@functools.lru_cache(maxsize=1)
def exported(name):
    model = MODELS[name][0]()
    return model, inductor_detops.export(model, [photograph("coffee", (120, 160))], max_images=7, thresholds=True)


def batches_for(model):
    seven = [photograph(*picture) for picture in PICTURES]
    seven.insert(1, blank(model, (80, 110)) if hasattr(model, "transform") else torch.full((3, 80, 110), GREY))
    return [seven[:1], seven[:2], seven]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(name, form, marks=pytest.mark.onnx if form == "onnx" else pytest.mark.slow)
        for name in MODELS
        for form in ("program", "onnx", "portable", "package")
    ],
)
def test_one_file_agrees_with_eager(enabled, name, form, tmp_path):
    model, program = exported(name)
    cases = {
        f"{len(images)} at {values}": (images, values) for images in batches_for(model) for values in MODELS[name][1]
    }
    calls = {case: (*as_batch(images, (3, 5)), *as_tensors(values)) for case, (images, values) in cases.items()}
    outcomes, totals = run_as(form, program, calls, tmp_path), set()
    for case, (images, values) in cases.items():
        expected = in_eager(model, images, values)
        assert [bool(len(found["boxes"])) for found in expected[:2]] == [True, False][: len(images)], case
        assert not isinstance(outcomes[case], str), f"{case}: {outcomes[case]}"
        assert_flat_as_eager(outcomes[case], images, expected)
        totals.add((len(images), len(outcomes[case]["image"])))
    assert len([total for count, total in totals if count == 7]) == 3
