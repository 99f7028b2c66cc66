"""Input that eager refuses is refused when compiled too, with an error of the same type."""

import pytest
import torch
import torchvision

import inductor_detops
from tests import detectors
from tests.detectors import assert_same_detections, photograph


def test_eager_keeps_torchvisions_text(enabled):
    image, offset, weight = torch.rand(1, 2, 4, 4), torch.zeros(1, 18, 2, 2), torch.rand(2, 2, 3, 3)
    with pytest.raises(RuntimeError, match=r"mask.shape\[1\] is not valid"):
        torchvision.ops.deform_conv2d(image, offset, weight, mask=torch.rand(1, 5, 2, 2))


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_rois_with_no_batch_index(name):
    torch.compiler.reset()
    op, inputs, errors = getattr(torchvision.ops, name), (torch.rand(1, 4, 8, 8), torch.rand(3, 4), 2), []
    for function in op, inductor_detops.compile(lambda *args: op(*args), backend="eager"):
        with pytest.raises(AssertionError) as raised:
            function(*inputs)
        errors.append((raised.type, str(raised.value).splitlines()[0]))
    assert errors[0] == errors[1]


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "backend"),
    [
        pytest.param("ssd", "inductor", marks=pytest.mark.slow),
        *((family, "aot_eager") for family in ("retinanet", "fcos", "faster_rcnn")),
    ],
)
def test_a_degenerate_target_in_eval_mode(family, backend):
    model, images = getattr(detectors, f"small_{family}")(), [photograph(size=(96, 96))]
    good, bad = ([{"boxes": torch.tensor([[5.0, 5, x2, 30]]), "labels": torch.tensor([1])}] for x2 in (20, 5))
    compiled = inductor_detops.compile(model, backend=backend, fullgraph=True)
    assert_same_detections(compiled(images, good), model(images, good))
    for function in (model, compiled):
        with pytest.raises(AssertionError, match="should have positive height and width"):
            function(images, bad)


def test_a_target_of_the_wrong_shape():
    model, images = detectors.small_ssd().train(), [photograph(size=(96, 96))]
    for function in (model, inductor_detops.compile(model, backend="eager")):
        with pytest.raises(AssertionError, match=r"shape \[N, 4\]"):
            function(images, [{"boxes": torch.ones(2, 5), "labels": torch.ones(2).long()}])


@pytest.mark.slow
def test_an_image_that_is_resized_to_nothing():
    transform = detectors.small_faster_rcnn().transform
    compiled = inductor_detops.compile(transform, dynamic=True, fullgraph=True)
    with pytest.raises(RuntimeError, match="should be greater than 0"):
        transform([torch.rand(3, 3, 4000)])
    with pytest.raises(RuntimeError, match="An image is too thin"):
        compiled([torch.rand(3, 3, 4000)])
    assert compiled([torch.rand(3, 30, 4000)])[0].image_sizes == [(2, 320)]
