"""Thresholds that change from call to call, as tensors and as numbers."""

import functools
import io

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms, nms

import inductor_detops
from inductor_detops._compat.inductor import lowering
from tests import detectors
from tests.compiling import graphs_at_most, no_eager_kernels
from tests.deploy.alone import build_package
from tests.deploy.batches import small_yolo
from tests.samples import OPS_BY_NAME

slow = pytest.mark.slow
# The last two boxes lie apart from the rest, and their IoU in fp32 is just above 0.3.
_BOXES, _SCORES, _CLASSES, _ = next(OPS_BY_NAME["detops::batched_nms"].samples())
BOXES = torch.cat([_BOXES.abs().round() + 20, torch.tensor([[0, 0, 10, 1], [0, 0, 3, 1]])])
INPUTS = BOXES, torch.linspace(1, 0, len(BOXES)), torch.cat([_CLASSES, _CLASSES.new_zeros(2)])
VALUES = 0.5, 0.1, 0.3, 0.9, 0.0


@pytest.fixture(autouse=True)
def _values_are_forgotten():
    torch.compiler.reset()


class Suppress(torch.nn.Module):
    def __init__(self, read=lambda threshold: threshold):
        super().__init__()
        self.read = read

    def forward(self, boxes, scores, classes, threshold):
        threshold = self.read(threshold)
        return nms(boxes, scores, threshold), batched_nms(boxes, scores, classes, threshold)


def check_thresholds(run, make):
    expected = [Suppress()(*INPUTS, make(value)) for value in VALUES]
    assert len({len(keep) for keep, _ in expected}) > 2
    torch.testing.assert_close([tuple(run(*INPUTS, make(value))) for value in VALUES], expected)


double = functools.partial(torch.tensor, dtype=torch.float64)
AS_IT_IS, BY_ITEM = Suppress(), Suppress(lambda tensor: tensor.item())
READERS = [pytest.param(AS_IT_IS, id="tensor"), pytest.param(BY_ITEM, id="item")]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
@pytest.mark.parametrize("make", [torch.tensor, double, lambda value: torch.tensor([value])], ids=["f32", "f64", "1d"])
@pytest.mark.parametrize("module", READERS)
def test_a_tensor_is_one_graph(module, make, backend):
    with graphs_at_most(1):
        check_thresholds(inductor_detops.compile(module, fullgraph=True, backend=backend), make)


def test_a_tensor_that_is_made_in_the_graph():
    module = Suppress(lambda _: torch.tensor(0.3))
    compiled = inductor_detops.compile(module, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*INPUTS, None), module(*INPUTS, None))


@slow
@pytest.mark.parametrize("make", [float, np.float64])
def test_a_number_is_two_graphs_on_our_kernel(make):
    compiled = inductor_detops.compile(Suppress(), fullgraph=True)
    with graphs_at_most(2):
        check_thresholds(compiled, make)
        with no_eager_kernels():
            compiled(*INPUTS, make(0.7))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("module", READERS)
def test_the_exported_threshold_is_an_input(enabled, module, strict):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (*INPUTS, torch.tensor(0.5)), strict=strict), file)
    check_thresholds(torch.export.load(file).module(), torch.tensor)


@slow
@pytest.mark.parametrize(("module", "make"), [(AS_IT_IS, double), (BY_ITEM, torch.tensor)], ids=["tensor", "item"])
def test_it_stays_an_input_of_a_portable_program_and_a_package(enabled, module, make, tmp_path):
    program = torch.export.export(module, (*INPUTS, make(0.5)))
    check_thresholds(inductor_detops.decompose(program).module(), make)
    check_thresholds(torch._inductor.aoti_load_package(str(build_package(program, tmp_path / "nms.pt2"))), make)


@slow
def test_a_lowering_of_the_users_own_still_gets_each_number(monkeypatch):
    def own(boxes, scores, threshold):
        seen.append(threshold)
        return lowering.fallback_handler(op, add_to_fallback_set=False)(boxes, scores, threshold)

    op, seen = torch.ops.torchvision.nms.default, []
    monkeypatch.setitem(lowering.lowerings, op, own)
    with torch._inductor.config.patch(force_disable_caches=True):
        check_thresholds(inductor_detops.compile(Suppress(), fullgraph=True), float)
    assert tuple(seen) == VALUES


@pytest.mark.parametrize(
    ("family", "owner", "backend"),
    [
        ("ssd", "", "aot_eager"),
        pytest.param("faster_rcnn", "roi_heads", "inductor", marks=slow),
        pytest.param("faster_rcnn", "rpn", "aot_eager", marks=slow),
        pytest.param("retinanet", "", "aot_eager", marks=slow),
        pytest.param("fcos", "", "aot_eager", marks=slow),
    ],
)
@pytest.mark.parametrize("name", ["nms_thresh", pytest.param("score_thresh", marks=slow)])
@torch.no_grad()
def test_a_sweep_of_twelve_values_compiles_twice(family, owner, backend, name):
    model, images = getattr(detectors, f"small_{family}")(), [detectors.photograph(size=(120, 150))]
    compiled, outcomes = inductor_detops.compile(model, fullgraph=True, backend=backend), set()
    with graphs_at_most(2):
        for value in 0.04, 0.12, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 0.975, 0.99, 0.997, 0.9995:
            setattr(model.get_submodule(owner), name, value)
            expected = model(images)
            detectors.assert_same_detections(compiled(images), expected)
            outcomes.add(tuple(expected[0]["scores"].tolist()))
    assert len(outcomes) > 2


@pytest.mark.parametrize(
    ("family", "owner", "backend"),
    [
        pytest.param("ssd", "", "aot_eager", marks=slow),
        pytest.param("mask_rcnn", "roi_heads", "inductor", marks=slow),
    ],
)
@torch.no_grad()
def test_the_first_change_of_one_frees_all_three(family, owner, backend):
    model, images = getattr(detectors, f"small_{family}")(), [detectors.photograph(size=(120, 150))]
    compiled, outcomes = inductor_detops.compile(model, fullgraph=True, backend=backend), set()
    changes = [("score_thresh", 0.05), ("score_thresh", 0.2), ("nms_thresh", 0.1)]
    with graphs_at_most(2):
        for name, value in *changes, *[("detections_per_img", most) for most in (3, 1, 0, 200, 2)]:
            setattr(model.get_submodule(owner), name, value)
            expected = model(images)
            detectors.assert_same_detections(compiled(images), expected)
            outcomes.add(tuple(expected[0]["scores"].tolist()))
    assert len(outcomes) > 5


@torch.no_grad()
def test_so_it_does_in_a_model_of_ones_own():
    torch.compile(lambda x, n: x + n, backend="eager")(torch.ones(1), 2)  # Dynamo fills its tables without us.
    model, images = small_yolo(), [detectors.photograph(size=(64, 80))]
    compiled, counts = inductor_detops.compile(model, fullgraph=True, backend="aot_eager"), set()
    with graphs_at_most(2):
        for name, value in ("max_det", 30), ("max_det", 5), ("max_det", 50), ("conf_thres", 0.1), ("iou_thres", 0.1):
            setattr(model, name, value)
            detectors.assert_same_detections(compiled(images), expected := model(images))
            counts.add(len(expected[0]["boxes"]))
    assert len(counts) > 3
