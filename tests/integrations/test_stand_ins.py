"""The mechanism of stand-ins: what it covers, and what it leaves alone."""

import dataclasses
import inspect
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name

import pytest
import torch
import torchvision
from torchvision.ops import MultiScaleRoIAlign, batched_nms

import inductor_detops
from inductor_detops._core.registry import Registry
from inductor_detops.integrations.stand_in import install_stand_in
from inductor_detops.integrations.torchvision.library import TORCHVISION
from tests.compiling import HAS_TORCHSCRIPT, graphs_at_most, profiled
from tests.detectors import assert_same_detections, photograph, small_faster_rcnn, small_mask_rcnn, small_retinanet

BOXES = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [0, 0, 10, 10]])
NMS_INPUTS = (BOXES, torch.tensor([0.9, 0.8, 0.7]), torch.tensor([0, 0, 1]))


class Suppress(torch.nn.Module):
    def forward(self, boxes, scores, classes):
        return batched_nms(boxes, scores, idxs=classes, iou_threshold=0.5)


@pytest.mark.parametrize("stand_in", TORCHVISION.stand_ins, ids=lambda stand_in: stand_in.target.rpartition(":")[2])
def test_the_installed_torchvision_is_the_one_that_is_mirrored(stand_in):
    target = resolve_name(stand_in.target)
    signature = inspect.signature(target)
    with inductor_detops.enable():
        assert stand_in.survey()[1] is None
        assert any(name.startswith("_detops_") for name in target.__code__.co_names)
        assert inspect.signature(target) == signature


@pytest.mark.parametrize(
    "change", [{"fingerprints": ("0" * 12,)}, {"helpers": ("gone",)}, {"target": "torchvision.ops:gone"}]
)
def test_code_that_differs_is_left_alone_with_a_warning(enabled, change):
    (stand_in,) = (stand_in for stand_in in TORCHVISION.stand_ins if stand_in.target.endswith(":batched_nms"))
    unfit, registry = dataclasses.replace(stand_in, function=lambda *args: 1 / 0, **change), Registry()
    try:
        with pytest.warns(UserWarning, match=f"leaves {unfit.target} alone"):
            install_stand_in(registry, unfit)
            assert torch.compile(Suppress(), backend="eager")(*NMS_INPUTS).tolist() == [0, 2]
    finally:
        registry.undo()


def test_eager_is_left_alone_while_another_thread_compiles(enabled):
    def run_eagerly():
        with profiled() as names:
            Suppress()(*NMS_INPUTS)
        return names

    def backend(graph, _):
        with ThreadPoolExecutor(1) as pool:
            seen.update(pool.submit(run_eagerly).result())
        return graph

    seen = set()
    torch.compile(lambda x: x + 1, backend=backend)(BOXES)
    assert "torchvision::nms" in seen and "detops::batched_nms" not in seen


def test_loose_arguments_that_torchvision_takes(enabled):
    nothing = torch.tensor([])
    assert torch.compile(Suppress(), backend="eager", fullgraph=True)(nothing, nothing, nothing).tolist() == []
    pooler = MultiScaleRoIAlign(["0"], 2, 2)
    inputs = {"0": torch.randn(1, 3, 8, 8)}, [BOXES], [(torch.tensor(32), torch.tensor(32))]
    torch.testing.assert_close(torch.compile(pooler, backend="eager")(*inputs), pooler(*inputs))


@torch.no_grad()
def test_a_head_of_another_make_is_one_graph(enabled):
    class Head(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, maps):
            return self.inner(maps)

    model, images = small_retinanet(), [photograph()]
    model.head = Head(model.head)
    assert_same_detections(torch.compile(model, backend="eager", fullgraph=True)(images), model(images))


@pytest.mark.parametrize("strict", [False, True])
def test_an_alias_from_before_enable_exports(enabled, strict):
    program = torch.export.export(Suppress(), NMS_INPUTS, strict=strict)
    assert "detops.batched_nms" in str(program.graph)
    assert program.module()(*NMS_INPUTS).tolist() == [0, 2]


@torch.no_grad()
def test_eager_script_and_fx_are_as_before():
    model, images = small_mask_rcnn(), [photograph()]
    expected, traced = model(images), torch.fx.symbolic_trace(MultiScaleRoIAlign(["0"], 2, 2)).code
    assert len(expected[0]["boxes"])
    with inductor_detops.enable():
        with profiled() as names:
            torch.testing.assert_close(model(images), expected, rtol=0, atol=0)
        assert {"torchvision::nms", "torchvision::roi_align"} <= names
        assert not any(name.startswith("detops::") for name in names)
        if HAS_TORCHSCRIPT:
            scripted = torch.jit.script(model)
            assert "detops" not in str(scripted.inlined_graph)
            assert_same_detections(scripted(images)[1], expected)
            assert torch.jit.script(batched_nms)(*NMS_INPUTS, 0.5).tolist() == [0, 2]
        assert torch.fx.symbolic_trace(MultiScaleRoIAlign(["0"], 2, 2)).code == traced
        assert "roi_align" in torch.fx.symbolic_trace(torchvision.ops.RoIAlign(2, 1.0, 2)).code


@torch.no_grad()
def test_what_a_subclass_overrides_stays_its_own(enabled):
    class Doubling(MultiScaleRoIAlign):
        def forward(self, *args):
            return 2 * super().forward(*args)

    class Dimming(torchvision.models.detection.transform.GeneralizedRCNNTransform):
        def batch_images(self, images, size_divisible=32):
            return 0.9 * images[0][None]

    model, images = small_faster_rcnn(box_roi_pool=Doubling(["0", "1", "2"], 7, 2)), [photograph()]
    model.transform.__class__ = Dimming
    expected = model(images)
    assert len(expected[0]["boxes"])
    assert_same_detections(torch.compile(model, backend="eager", fullgraph=True)(images), expected)


def test_a_pooler_is_compiled_once_whatever_runs_first(enabled):
    pooler = MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=20, canonical_level=2)
    maps = {"fine": torch.randn(2, 3, 16, 16), "skipped": torch.ones(1), "coarse": torch.randn(2, 3, 8, 8)}
    inputs = maps, [torch.tensor([[0.0, 0, 60, 60]]), BOXES], [(64, 60), (50, 64)]
    compiled = torch.compile(pooler, backend="eager", fullgraph=True)
    with graphs_at_most(1):
        for _ in range(2):
            torch.testing.assert_close(compiled(*inputs), pooler(*inputs))
    assert pooler.scales == [0.25, 0.125]


def test_a_batch_index_above_256_survives_bfloat16_boxes(enabled):
    features = torch.arange(260.0).reshape(260, 1, 1, 1).expand(260, 1, 2, 2)
    boxes = [torch.zeros(0, 4, dtype=torch.bfloat16)] * 259 + [torch.tensor([[0, 0, 1, 1]], dtype=torch.bfloat16)]
    assert torch.compile(torchvision.ops.roi_align, backend="eager", fullgraph=True)(features, boxes, 1).item() == 259
