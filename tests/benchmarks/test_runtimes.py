from dataclasses import replace

import pytest
import torch
from torch._inductor.utils import run_and_get_cpp_code

from benchmarks import checks, runtimes
from benchmarks.cases import detection
from benchmarks.exports import Exports
from benchmarks.networks import with_networks_converted
from benchmarks.ways import WAYS
from tests.benchmarks.cheap import OneLayerDetector
from tests.detectors import assert_same_detections, photograph, small_mask_rcnn, small_retinanet, small_ssd


@pytest.fixture(autouse=True)
def _keeps_the_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("build", "count"), [(small_mask_rcnn, 3), (small_retinanet, 1), (small_ssd, 1)])
@torch.no_grad()
def test_every_layer_of_a_detector_goes_to_the_runtime(build, count):
    model, image, networks = build(), photograph(), []
    converted = with_networks_converted(model, image, lambda name, network, input: networks.append(network) or network)
    for _ in range(2):
        assert_same_detections(converted([image]), model([image]))
    assert len(networks) == count and not list(converted.parameters())


def test_an_export_is_kept_until_the_weights_change(tmp_path):
    model, image, calls = OneLayerDetector().requires_grad_(False), photograph(), []
    model.register_forward_hook(lambda *_: calls.append(None))
    first = Exports(tmp_path, model, image).eager_result()
    assert_same_detections(Exports(tmp_path, model, image).eager_result(), first)
    assert len(calls) == 1
    model.layer.bias += 1
    assert_same_detections(Exports(tmp_path, model, image).eager_result(), model([image]))


@pytest.mark.parametrize(("offered", "chosen"), [(slice(4), "quick"), (slice(2), "wrong")])
def test_the_fastest_right_form_is_timed(monkeypatch, tmp_path, offered, chosen):
    work, notes = replace(detection(OneLayerDetector()), exports=tmp_path), {}
    right = work.call(work.function)
    results = {"wrong": [{**right[0], "boxes": right[0]["boxes"] + 1}], "slow": right, "quick": right}
    builders = [(name, lambda name=name: lambda: results[name], False) for name in results]
    monkeypatch.setattr(runtimes, "_builders", lambda *_: [("broken", lambda: 1 / 0, False), *builders][offered])
    monkeypatch.setattr(runtimes, "race", lambda forms: {n: {"wrong": 1, "slow": 3, "quick": 2}[n] for n in forms})
    call = runtimes.fastest("openvino", None, checks.same_detections, work, notes)
    assert notes["form"] == chosen and call() is results[chosen]
    assert notes["rejected_forms"]["broken"] == "fails: division by zero"
    assert notes["rejected_forms"]["wrong"].startswith("is wrong: DIFFERS")


@pytest.mark.slow
def test_the_int8_candidate_runs_a_package_of_int8_layers(enabled):
    pytest.importorskip("torchao")
    work, way = detection(small_mask_rcnn()), WAYS["int8"]
    call, source = run_and_get_cpp_code(way.start, work, {})
    assert "cpp_detops_int8_convolution" in source and "cpp_detops_convolution" not in source
    way.check(call(), work.call(work.function))


@pytest.mark.slow
@pytest.mark.parametrize(("peer", "routes"), [("onnxruntime", 3), ("openvino", 4)])
def test_every_route_into_a_runtime_gives_eagers_detections(tmp_path, peer, routes):
    if lacking := WAYS[peer].lacking():
        pytest.skip(f"needs {lacking[0]}")
    torch.set_num_threads(1)
    work, notes = replace(detection(small_retinanet()), exports=tmp_path), {}
    checks.same_detections(WAYS[peer].start(work, notes)(), work.call(work.function))
    assert not notes["rejected_forms"] and len(notes["form_seconds"]) == routes
