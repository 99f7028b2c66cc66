"""The tensors that torchvision's v2 transforms return, in place of plain ones."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import inductor_detops
from tests.compiling import graphs_at_most
from tests.detectors import assert_same_detections, photograph, small_mask_rcnn, small_ssd
from tests.integrations.test_training import COUNTS, batch, check_step, trainable

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _sizes_are_forgotten():
    torch.compiler.reset()


def transformed(images, targets):
    def target_for(image, target):
        boxes = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=image.shape[1:])
        # KeyPoints refuses the column of visibilities that the detector needs, except as a cast.
        points = target["keypoints"].as_subclass(tv_tensors.KeyPoints)
        points.canvas_size = boxes.canvas_size
        return {**target, "boxes": boxes, "masks": tv_tensors.Mask(target["masks"]), "keypoints": points}

    return [v2.ToImage()(image) for image in images], list(map(target_for, images, targets))


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("ssd", "eager"),
        pytest.param("mask_rcnn", "inductor", marks=slow),
        *(pytest.param(family, "aot_eager", marks=slow) for family in ("keypoint_rcnn", "retinanet", "fcos")),
    ],
)
def test_training_takes_one_graph_for_any_objects_and_one_more_for_any_size(family, backend):
    model = trainable(family)
    compiled = inductor_detops.compile(model, fullgraph=True, backend=backend)
    for growth in (0, 9):
        with graphs_at_most(1):
            for seed, counts in enumerate(COUNTS, 1):
                check_step(compiled, model, transformed(*batch(counts, seed, growth * seed)))


@pytest.mark.parametrize("make", [small_ssd, pytest.param(small_mask_rcnn, marks=slow)])
@torch.no_grad()
def test_inference_on_images_of_changing_size(make):
    model = make()
    compiled = inductor_detops.compile(model, backend="eager")
    with graphs_at_most(2):
        for size in (120, 150), (120, 170), (90, 60):
            images = [tv_tensors.Image(photograph(size=size))]
            assert_same_detections(compiled(images), model(images))
            assert not vars(images[0])


def test_a_transform_of_the_users_own_sees_the_classes_and_their_attributes():
    model = trainable("ssd")

    class Converting(type(model.transform)):
        def forward(self, images, targets):
            assert isinstance(images[0], tv_tensors.Image)
            width = targets[0]["boxes"].canvas_size[1]
            return super().forward(images, [{**each, "boxes": each["boxes"] + width / 50} for each in targets])

    model.transform.__class__ = Converting
    check_step(inductor_detops.compile(model, fullgraph=True, backend="eager"), model, transformed(*batch(COUNTS[0])))
