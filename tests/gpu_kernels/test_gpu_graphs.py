"""Compiled graphs on a real GPU."""

import contextlib

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import inductor_detops
from inductor_detops import Settings
from inductor_detops.gpu import records, results
from tests.detectors import assert_same_detections, photograph, small_mask_rcnn
from tests.gpu_kernels.inputs import ENTRIES, map_tensors, moved
from tests.samples import assert_matches

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def never_waiting(gpu):
    if gpu.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if gpu.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def test_every_op_but_those_with_a_count_runs_without_the_host_waiting(gpu):
    entries = [entry for entry in ENTRIES if not entry.name.endswith("nms")]
    ops, samples = [entry.op for entry in entries], [next(entry.samples()) for entry in entries]
    on_gpu = moved(samples, gpu)
    with inductor_detops.enable(Settings(gpu_kernels="triton")):
        compiled = torch.compile(lambda all_args: [op(*all_args[i]) for i, op in enumerate(ops)], fullgraph=True)
        compiled(on_gpu)
        with never_waiting(gpu):
            results = compiled(on_gpu)
    expected = [entry.reference(*args) for entry, args in zip(entries, samples, strict=True)]
    assert_matches(map_tensors(torch.Tensor.cpu, results), expected)


@pytest.mark.parametrize("gpu_kernels", ["triton", "torchvision"])
def test_mask_rcnn_against_eager(gpu, gpu_kernels):
    model, images = small_mask_rcnn().to(gpu), [photograph().to(gpu)]
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = model(images)
        with inductor_detops.enable(Settings(gpu_kernels=gpu_kernels)):
            actual, (source,) = run_and_get_code(torch.compile(model, fullgraph=True), images)
    assert len(expected[0]["boxes"]) > 0
    assert ("detops_nms_suppress" in source) == ("detops_roi_align" in source) == (gpu_kernels == "triton")
    assert_same_detections(*map_tensors(torch.Tensor.cpu, (actual, expected)))


def test_every_kernel_passes_its_trial(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(records, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(results, "_known", results._Knowledge())
    with results.one_round():
        found = {name: results.result_of(name, gpu) for name in results.kernel_names()}
    assert {name: result.reason for name, result in found.items() if not result.accepted} == {}
