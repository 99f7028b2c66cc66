"""What other runtimes need of our ONNX form. TensorRT's limits are those that its makers publish."""

import math
from importlib.util import find_spec

import pytest
import torch

import inductor_detops
from benchmarks import peers
from inductor_detops.deploy.onnx import to_onnx
from inductor_detops.ops.inputs import Scene
from tests import detectors
from tests.deploy.onnx_runtime import Call, translate
from tests.samples import assert_matches
from tests.samples import nms as reference

pytestmark = pytest.mark.usefixtures("enabled")

MOST_IN_NMS, MOST_FROM_TOPK = 5000, 3839


def tunable(boxes, scores, classes, threshold):
    return torch.ops.detops.tunable_nms(boxes, scores, classes, threshold)


def for_any_count(function, *tensors):
    sizes = tuple({0: torch.export.Dim.DYNAMIC} if tensor.dim() else None for tensor in tensors)
    return translate(Call(function, *tensors), tensors, dynamic_shapes=(sizes,))


def scene(count):
    drawn = Scene()
    return drawn.scattered_boxes(count), (drawn.scores(count) * 7).round(), torch.arange(count) % 5 * 1000 - 7


def test_no_topk_passes_tensorrts_limit_before_its_nms_does():
    arguments = *scene(MOST_IN_NMS), torch.tensor(0.7)
    program = for_any_count(tunable, *arguments)
    program.model.graph.outputs.extend(node.outputs[1] for node in program.model.graph if node.op_type == "TopK")
    keep, *sorted_parts = program(*arguments)
    assert_matches(keep, reference.tunable_nms(*arguments))
    assert 0 < max(map(len, sorted_parts)) <= MOST_FROM_TOPK


def in_openvino(program, path):
    program.save(path)
    request = peers.openvino_request(path)
    return lambda *tensors: [torch.tensor(each) for each in request.infer([t.numpy() for t in tensors]).to_tuple()]


needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")


@pytest.mark.onnx
@pytest.mark.parametrize("runtime", ["onnxruntime", pytest.param("openvino", marks=needs_openvino)])
def test_an_iou_that_equals_the_threshold_does_not_suppress(runtime, tmp_path):
    def fixed(boxes, scores):
        return [torch.ops.torchvision.nms(boxes, scores, threshold) for threshold in (0.0, 0.2, 0.25, 0.5, 1.0)]

    # Small whole corners give every simple fraction as an IoU.
    corners = torch.randint(8, (300, 2, 2), generator=torch.Generator().manual_seed(0))
    boxes, (_, scores, classes) = corners.sort(1)[0].flatten(1).float(), scene(300)
    programs = for_any_count(fixed, boxes, scores), for_any_count(tunable, boxes, scores, classes, torch.tensor(0.5))
    if runtime == "openvino":
        programs = [in_openvino(program, tmp_path / f"{index}.onnx") for index, program in enumerate(programs)]
    for count in (300, 1, 0):
        assert_matches(programs[0](boxes[:count], scores[:count]), fixed(boxes[:count], scores[:count]))
    thresholds = torch.tensor([0, 1 / 3, 0.2, 0.25, 0.5, 2 / 3, 0.75, 1])
    for threshold in [*thresholds, *thresholds.nextafter(torch.tensor(0.0))]:
        arguments = boxes, scores, classes, threshold
        assert_matches(programs[1](*arguments)[0], reference.tunable_nms(*arguments), f"at {threshold:.9f}")
    assert len(reference.nms(boxes, scores, 0.5)) > len(reference.nms(boxes, scores, math.nextafter(0.5, 0)))


@pytest.mark.onnx
@needs_openvino
def test_openvino_itself_still_suppresses_at_the_threshold():
    boxes, scores = torch.tensor([[0.0, 0, 2, 1], [0, 0, 1, 1]]), torch.tensor([2.0, 1])
    assert all(len(form()) == 1 for form in peers.openvino_nms(boxes, scores, 0.5).values())


@pytest.mark.onnx
@needs_openvino
@pytest.mark.parametrize("family", ["mask_rcnn", "keypoint_rcnn", "retinanet"])
@torch.no_grad()
def test_a_detector_in_openvino(family, tmp_path):
    model = getattr(detectors, f"small_{family}")()
    run = in_openvino(to_onnx(inductor_detops.export(model, [detectors.photograph()])), tmp_path / "model.onnx")
    image = detectors.photograph("chelsea", (333, 211))
    (expected,) = model([image])
    assert len(expected["boxes"]) > 10
    detectors.assert_same_detections([dict(zip(expected, run(image), strict=True))], [expected])
