"""One program for 1 to N images, with thresholds as inputs."""

import pytest
import torch

import inductor_detops
from tests.deploy.batches import GREY, as_batch, as_bytes, as_tensors, assert_flat_as_eager, in_eager, small_yolo
from tests.detectors import photograph

IMAGES = [as_bytes(photograph("astronaut", (100, 130))), as_bytes(torch.full((3, 41, 150), GREY))]
IMAGES.append(as_bytes(photograph("coffee", (64, 65))))
VALUES = 0.2, 0.5, 20


@pytest.fixture(scope="module")
def yolo():
    return small_yolo()


@pytest.fixture(scope="module")
def program(yolo):
    return inductor_detops.export(yolo, IMAGES[:1], max_images=3, thresholds=True)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_bytes_in_any_number_at_any_thresholds(yolo, program, count):
    detect, images, counts = program.module(), IMAGES[:count], set()
    for values in VALUES, (0.3, 0.2, 50), (0.2, 0.9, 3), (0.2, 0.5, 0):
        expected = in_eager(yolo, images, values)
        assert_flat_as_eager(detect(*as_batch(images, (3, 20)), *as_tensors(values)), images, expected)
        counts.add(len(expected[0]["boxes"]))
        assert not any(len(found["boxes"]) for found in expected[1:2])
    assert len(counts) == 4
    assert (yolo.conf_thres, yolo.iou_thres, yolo.max_det) == (0.25, 0.45, 30)
