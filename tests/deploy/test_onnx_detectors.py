"""Whole detectors under ONNX Runtime, against eager."""

import pytest
import torch

import inductor_detops
from inductor_detops.deploy.onnx import to_onnx
from inductor_detops.zoo.detectors import build_detector
from inductor_detops.zoo.seeded import seed_weights
from tests import detectors
from tests.deploy.onnx_runtime import assert_only_listed_operators, operators, translate
from tests.detectors import assert_same_detections, photograph

BIAS = "roi_heads.box_predictor.cls_score.bias"


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def with_a_bias(model):
    """The exporter would drop a bias of zeros, and ``check_none`` needs one to change."""
    if hasattr(model, "roi_heads"):
        model.get_parameter(BIAS)[0] += 0.01
    return model


def check(program, model, images):
    """The number of detections, on which the two agree."""
    expected = model(images)
    outputs = iter(program(images))
    assert_same_detections([{key: next(outputs) for key in found} for found in expected], expected)
    return sum(len(found["boxes"]) for found in expected)


def check_none(program, model, images):
    """Lets the background win everywhere, in the weights of both."""
    from onnxscript import ir

    bias = model.get_parameter(BIAS)
    bias[0] += 100
    program.model.graph.initializers[BIAS].const_value = ir.tensor(bias.detach().numpy(), name=BIAS)
    program.release()
    assert check(program, model, images) == 0


def other_photographs():
    return [photograph("coffee"), photograph("chelsea", (333, 211))]


@pytest.mark.onnx
@pytest.mark.parametrize("family", ["faster_rcnn", "mask_rcnn", "keypoint_rcnn", "retinanet", "fcos", "ssd"])
def test_a_program_takes_any_size(family):
    model = with_a_bias(getattr(detectors, f"small_{family}")())
    program = to_onnx(inductor_detops.export(model, [photograph()]))
    assert not inductor_detops.is_enabled()
    assert "NonMaxSuppression" in operators(program)
    assert_only_listed_operators(program)
    assert [value.name for value in program.model.graph.inputs] == ["image"]
    assert [value.name for value in program.model.graph.outputs] == list(model([photograph()])[0])
    for image in other_photographs():
        assert check(program, model, [image]) > 10
    if family.endswith("rcnn"):
        check_none(program, model, [image])


@pytest.mark.onnx
def test_a_model_goes_straight_into_the_exporter(enabled):
    model = with_a_bias(detectors.small_mask_rcnn())
    program = translate(model, ([photograph(size=(200, 300))],))
    assert {"NonMaxSuppression", "RoiAlign"} <= operators(program)
    images = [photograph("coffee", (200, 300))]
    assert check(program, model, images) > 10
    check_none(program, model, images)


@pytest.mark.onnx
def test_two_images():
    model = detectors.small_faster_rcnn()
    program = to_onnx(inductor_detops.export(model, [photograph()] * 2))
    assert [value.name for value in program.model.graph.inputs] == ["image_0", "image_1"]
    assert [value.name for value in program.model.graph.outputs][2:4] == ["scores_0", "boxes_1"]
    assert check(program, model, other_photographs()) > 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn"])
def test_full_size(name):
    example = photograph("coffee", (480, 640))
    model = with_a_bias(seed_weights(build_detector(name), example))
    program = to_onnx(inductor_detops.export(model, [example]))
    assert {"NonMaxSuppression", "RoiAlign"} <= operators(program)
    images = [photograph(size=(500, 430))]
    assert check(program, model, images) > 10
    check_none(program, model, images)
