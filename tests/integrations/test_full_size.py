"""torchvision's own detectors, unmodified, on photographs."""

import pytest
import torch

from inductor_detops.zoo.detectors import build_detector, detector_names
from inductor_detops.zoo.seeded import seed_weights
from tests.compiling import graphs_at_most, no_eager_kernels
from tests.detectors import SIZES, assert_same_detections, check_many_one_and_none, photograph, share_on_bf16_grid


@pytest.fixture(autouse=True)
def _inference(enabled):
    with torch.no_grad():
        yield


def coffee():
    return photograph("coffee", (480, 640))


def seeded(name, **options):
    return seed_weights(build_detector(name, **options), coffee())


@pytest.mark.slow
@pytest.mark.parametrize(("count", "fullgraph"), [(1, False), (2, True)], ids=["one image", "two images"])
def test_mask_rcnn(count, fullgraph):
    model = seeded("maskrcnn_resnet50_fpn")
    with graphs_at_most(1):
        check_many_one_and_none(torch.compile(model, fullgraph=fullgraph), model, [coffee(), photograph()][:count])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["fasterrcnn_resnet50_fpn", "fasterrcnn_mobilenet_v3_large_fpn", "maskrcnn_resnet50_fpn"]
)
def test_boxes_are_off_the_bf16_grid_under_autocast(name):
    model, image = seeded(name), photograph(size=(800, 800))
    with graphs_at_most(1), torch.autocast("cpu"):
        (found,) = torch.compile(model, fullgraph=True)([image])
    assert found["boxes"].dtype == torch.float32
    assert share_on_bf16_grid(found["boxes"], image) < 0.1


@pytest.mark.slow
def test_mask_rcnn_on_any_size():
    model = seeded("maskrcnn_resnet50_fpn")
    compiled = torch.compile(model)
    with graphs_at_most(2):
        for size in SIZES:
            images = [photograph("coffee", size)]
            expected = model(images)
            assert len(expected[0]["boxes"])
            assert_same_detections(compiled(images), expected)


@pytest.mark.zoo
@pytest.mark.parametrize("name", detector_names())
def test_every_detector_is_one_graph_and_agrees_with_eager(name):
    model, images = seeded(name), [coffee()]
    expected = model(images)
    assert len(expected[0]["boxes"])
    compiled = torch.compile(model, fullgraph=True)
    with graphs_at_most(1):
        assert_same_detections(compiled(images), expected)
        with no_eager_kernels():
            compiled(images)
