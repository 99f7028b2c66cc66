"""Stock ``torch.export`` while enabled, and ``inductor_detops.export``."""

import copy
import gzip
import io
import warnings
from pathlib import Path

import pytest
import torch

import inductor_detops
from inductor_detops.zoo.detectors import build_detector, detector_names
from inductor_detops.zoo.seeded import seed_weights
from tests import detectors
from tests.cli.own import Whole
from tests.compiling import graphs_at_most
from tests.deploy.alone import as_decoded, reloaded
from tests.detectors import assert_same_detections, photograph

slow = pytest.mark.slow
SIZE = (200, 300)
FAMILIES = ["faster_rcnn", "mask_rcnn", "keypoint_rcnn", "retinanet", "fcos", "ssd"]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def check(module, model, images, expected=None):
    expected = expected or model(images)
    assert all(len(found["boxes"]) for found in expected)
    assert_same_detections(module(images), expected)


def stock_export(model, images, strict):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(side effects|assigned during export)")
        return torch.export.export(model, (images,), strict=strict)


@pytest.mark.parametrize(
    ("family", "strict"),
    [
        pytest.param(family, strict, marks=[slow] * ((family, strict) not in [("faster_rcnn", False), ("fcos", True)]))
        for family in FAMILIES
        for strict in (False, True)
    ],
)
def test_stock_export_survives_save_and_load(enabled, family, strict):
    model = getattr(detectors, f"small_{family}")()
    program = stock_export(model, [photograph("coffee", SIZE)], strict)
    check(reloaded(program).module(), model, [photograph("astronaut", SIZE)])


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_any_size_survives_save_and_load(family):
    model = getattr(detectors, f"small_{family}")()
    module = reloaded(inductor_detops.export(model, [photograph("coffee", SIZE)])).module()
    for size in [SIZE, (333, 222), (40, 600), (3, 3)]:
        check(module, model, [as_decoded(photograph("astronaut", size))])


def attributes(model):
    """Everything that a module holds beside its weights, hooks included."""
    return [
        {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(part).items()}
        for part in model.modules()
    ]


@slow
def test_two_images_of_any_sizes_from_a_model_that_stays_as_it_was():
    model = detectors.small_faster_rcnn()
    model.roi_heads.box_roi_pool.scales = model.roi_heads.box_roi_pool.map_levels = None  # As before its first call.
    square, before = photograph(size=(128, 128)), attributes(model)
    program = inductor_detops.export(model, [square, square])
    assert not inductor_detops.is_enabled()
    assert attributes(model) == before
    assert program.state_dict.keys() == model.state_dict().keys()

    images = [photograph("coffee", (150, 400)), as_decoded(photograph("astronaut", (333, 222)))]
    check(program.module(), model, images)
    with inductor_detops.enable(), graphs_at_most(1):
        check(torch.compile(model, fullgraph=True, backend="eager"), model, images)
    with pytest.raises(RuntimeError, match="An image is too thin"):
        program.module()([square, torch.rand(3, 3, 2000)])


@pytest.fixture(scope="module")
def ssd():
    return detectors.small_ssd()


@pytest.fixture(scope="module")
def program(ssd):
    return inductor_detops.export(ssd, [photograph("coffee", SIZE)])


@pytest.fixture(scope="module")
def loaded(program):
    return reloaded(program).module()


IMAGE = torch.rand(3, 20, 30)
BAD_IMAGES = {
    "no list": (IMAGE[None], TypeError, r"images is a Tensor, but must be a list.*Pass \[image\]"),
    "no tensor": ([IMAGE.numpy()], TypeError, r"images\[0\] is a ndarray, but must be a tensor"),
    "integers": ([IMAGE.int()], TypeError, r"images\[0\] has dtype torch.int32, but must be floating"),
    "batch": ([IMAGE[None]], RuntimeError, r"has shape \[1, 3, 20, 30\], but \[C,H,W\] was expected"),
    "small": ([IMAGE[:, :2]], RuntimeError, "is 2×30 pixels, but each side must be from 3 to 32768"),
    "large": ([torch.rand(3, 3, 32769)], RuntimeError, "is 3×32769 pixels, but each side must be from 3 to 32768"),
}


@pytest.mark.parametrize("name", BAD_IMAGES)
def test_bad_images_are_named_by_export_and_by_the_program(ssd, program, name):
    images, kind, message = BAD_IMAGES[name]
    with pytest.raises(kind, match=message):
        inductor_detops.export(ssd, images)
    with pytest.raises(kind, match=message):
        program.module()(images)


def test_bytes_are_taken_if_the_example_was_of_bytes(program):
    picture = (photograph("astronaut", SIZE) * 255).byte()
    with pytest.raises(TypeError, match=r"images\[0\] has dtype torch.uint8, but must be floating"):
        program.module()([picture])
    model = Whole().eval()
    module = inductor_detops.export(model, [IMAGE.byte()]).module()
    check(module, model, [as_decoded(picture)], model([picture / 255]))
    with pytest.raises(RuntimeError, match=r"exported for \[3,H,W\] of torch.uint8"):
        module([picture / 255])


@pytest.mark.parametrize("count", [0, 2])
def test_another_number_of_images(program, loaded, count):
    with pytest.raises(ValueError, match=f"exported for 1 image in a call, but got {count}"):
        program.module()([IMAGE] * count)
    with pytest.raises(ValueError, match="inputs have the same number"):
        loaded([IMAGE] * count)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (IMAGE[:, :0], r"images\[0\].size\(\)\[1\] >= 3"),
        (torch.rand(3, 3, 32769), r"images\[0\].size\(\)\[2\] <= 32768"),
        (IMAGE[:1], r"images\[0\].size\(\)\[0\] == 3"),
        (IMAGE.byte(), "dtype mismatch"),
    ],
    ids=["empty", "large", "grey", "bytes"],
)
def test_a_loaded_program_still_refuses(loaded, image, message):
    with pytest.raises((AssertionError, RuntimeError), match=message):
        loaded([image])


@pytest.mark.parametrize("size", [(3, 3), (333, 222), (3, 32768)], ids=str)
def test_the_ends_of_the_range(ssd, program, loaded, size):
    images = [photograph("astronaut", size)]
    check(loaded, ssd, images)
    check(program.module(), ssd, tuple(images))


def test_what_export_refuses(ssd):
    with pytest.raises(ValueError, match="images is empty"):
        inductor_detops.export(ssd, [])
    with pytest.raises(TypeError, match=r"model is a method, but must be a torch.nn.Module"):
        inductor_detops.export(ssd.forward, [IMAGE])
    partly = copy.deepcopy(ssd)
    partly.head.train()
    with pytest.raises(ValueError, match=r"model.head is in training mode.*Call model.eval\(\)"):
        inductor_detops.export(partly, [IMAGE])


class Orientation(torch.nn.Module):
    def forward(self, images):
        return images[0].mean((1, 2)) + (images[0].shape[1] > images[0].shape[2] or 7)


def test_a_model_that_branches_on_the_size_is_refused():
    with pytest.raises(RuntimeError, match=r"right only while images\[0\].size\(\)\[1\] <= images\[0\].size\(\)\[2\]"):
        inductor_detops.export(Orientation().eval(), [IMAGE])


class Forwarding(Whole):
    def forward(self, *args):
        return super().forward(*args)


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel, lambda model: model])
def test_a_wrapped_model(wrap):
    model = Forwarding()
    program = inductor_detops.export(wrap(model).eval(), [IMAGE])
    assert program.state_dict.keys() == model.state_dict().keys()
    check(program.module(), model, [photograph()])


@pytest.mark.parametrize("image", [IMAGE[:1], IMAGE.double()], ids=["grey", "fp64"])
def test_the_program_names_its_channels_and_dtype(program, image):
    with pytest.raises(RuntimeError, match=r"images\[0\] is .* exported for \[3,H,W\] of torch.float32"):
        program.module()([image])


def test_a_failed_export_leaves_no_trace(ssd):
    before = attributes(ssd)
    with pytest.raises(RuntimeError, match=r"broadcast|must match"):
        inductor_detops.export(ssd, [torch.rand(4, 20, 30)])
    assert attributes(ssd) == before
    assert not inductor_detops.is_enabled()


class OwnOps(torch.nn.Module):
    """``own_ops.pt2.gz`` is its program on ``own_op_inputs()``, as version 0.1.0 saved it. Never write it again."""

    def forward(self, boxes, scores, classes, maps):
        detops, rois = torch.ops.detops, torch.nn.functional.pad(boxes, (1, 0))
        pyramid = [maps[:1], maps[:1, :, ::2, ::2]]
        pooled = detops.multiscale_roi_align(pyramid, rois, classes, [1.0, 0.5], 2, 2, 2, False)
        return (
            detops.batched_nms(boxes, scores, classes, 0.5),
            *detops.nms_padded(boxes, scores, 0.5, 4, 0.1, classes),
            pooled,
            *detops.multiscale_roi_align_backward(pooled, rois, classes, [1.0, 0.5], 1, [4, 2], [4, 2], 2, False),
            detops.paste_masks(maps, boxes, 6, 7, 1),
            detops.heatmap_peaks(maps, boxes[:, 2:]),
        )


def own_op_inputs():
    boxes = torch.tensor([[0.0, 0, 3, 3], [0, 0, 3, 4], [1, 0, 4, 3]])
    return boxes, torch.tensor([0.7, 0.9, 0.8]), torch.tensor([0, 0, 1]), torch.arange(48.0).sin().view(3, 1, 4, 4)


def test_a_program_that_an_earlier_release_saved_still_loads(enabled):
    stored = gzip.decompress(Path(__file__).with_name("own_ops.pt2.gz").read_bytes())
    results = torch.export.load(io.BytesIO(stored)).module()(*own_op_inputs())
    assert results[0].tolist() == [1, 2]
    torch.testing.assert_close(results, OwnOps()(*own_op_inputs()), rtol=0, atol=0)


def seeded(name):
    return seed_weights(build_detector(name), photograph("coffee", (480, 640)))


@pytest.mark.zoo
@pytest.mark.parametrize("name", detector_names())
def test_every_detector_exports_and_agrees_with_eager(enabled, name):
    model, example, images = seeded(name), [photograph("chelsea", (480, 640))], [photograph("coffee", (480, 640))]
    expected = model(images)
    for strict in (False, True):
        check(reloaded(stock_export(model, example, strict)).module(), model, images, expected)


@pytest.mark.zoo
@pytest.mark.parametrize("name", detector_names())
def test_every_detector_exports_for_any_size(name):
    model = seeded(name)
    program = inductor_detops.export(model, [photograph("chelsea", (480, 640))])
    check(reloaded(program).module(), model, [photograph("coffee", (500, 420))])


def test_a_model_that_takes_one_size_alone():
    class Flat(torch.nn.Module):
        def forward(self, images):
            return [{"scores": images[0].flatten() * torch.arange(60)}]

    image = torch.rand(3, 4, 5)
    with pytest.raises(RuntimeError, match="pass fixed_size=True"):
        inductor_detops.export(Flat().eval(), [image])
    exported = inductor_detops.export(Flat().eval(), [image], fixed_size=True).module()
    torch.testing.assert_close(exported([image]), Flat()([image]))
    with pytest.raises(RuntimeError, match="is 5×4 pixels, but the program was exported for 4×5 alone"):
        exported([image.mT])
