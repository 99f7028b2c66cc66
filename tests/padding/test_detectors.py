"""The pass on whole detectors. A CPU stands in for the GPU, so that Inductor's code for the padded graph runs."""

import logging

import pytest
import torch

import inductor_detops
from inductor_detops import Settings
from inductor_detops.padding import on_gpu
from tests import detectors
from tests.compiling import graphs_at_most, profiled
from tests.detectors import assert_same_detections, check_many_one_and_none, photograph
from tests.padding.test_rules import filters_then_nms
from tests.samples import assert_matches
from tests.samples.implementations import TINY, workload


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(on_gpu, "PADDED_ON", ("cpu",))
    caplog.set_level(logging.INFO, "inductor_detops.padding")
    torch.compiler.reset()
    # The cache's key does not know of the change of device.
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def waits(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "inductor_detops.padding"]


def searches(compiled, *args):
    with profiled() as names:
        compiled(*args)
    return "aten::nonzero" in names


@pytest.mark.parametrize(
    ("settings", "trains", "is_padded"),
    [
        pytest.param(Settings(), False, True, id="inference"),
        pytest.param(Settings(pad_on_gpu=False), False, False, id="switched off", marks=pytest.mark.slow),
        pytest.param(Settings(), True, False, id="training", marks=pytest.mark.slow),
    ],
)
def test_where_the_pass_applies(settings, trains, is_padded):
    boxes, scores, classes, _ = workload("detops::batched_nms", TINY)
    args = boxes.requires_grad_(trains), scores, classes
    compiled = inductor_detops.compile(filters_then_nms, settings=settings, fullgraph=True)
    assert_matches(compiled(*args), filters_then_nms(*args))
    assert searches(compiled, *args) != is_padded


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("family", ["mask_rcnn", "keypoint_rcnn"])
def test_two_stages_on_two_images(family, caplog):
    model, images = getattr(detectors, f"small_{family}")(), [photograph(), photograph("coffee")]
    compiled = inductor_detops.compile(model, fullgraph=True)
    with graphs_at_most(1):
        check_many_one_and_none(compiled, model, images)
    assert 1 <= len(waits(caplog)) <= len(images), waits(caplog)
    assert not searches(compiled, images)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("family", ["faster_rcnn", "retinanet", "fcos", "ssd"])
def test_images_of_any_size(family, caplog):
    model = getattr(detectors, f"small_{family}")()
    compiled = inductor_detops.compile(model, fullgraph=True, dynamic=True)
    with graphs_at_most(1):
        for size in detectors.SIZES[:4]:
            images = [photograph(size=size)]
            expected = model(images)
            assert len(expected[0]["boxes"]) > 0
            assert_same_detections(compiled(images), expected)
    assert waits(caplog) == ["The host waits for a count in front of output: the caller gets it."]
