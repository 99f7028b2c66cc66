"""What Inductor generates around the Triton kernels: read as text for CUDA, and run on CPU tensors."""

import contextlib
import dataclasses
import logging
import re
from collections import Counter

import pytest
import torch
import torchvision
import triton
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.utils import run_and_get_code

import inductor_detops
from inductor_detops import Settings
from inductor_detops.kernels.triton.host import EagerHost
from tests.compiling import no_eager_kernels, run_python
from tests.detectors import assert_same_detections, photograph, small_mask_rcnn
from tests.gpu_kernels.inputs import ENTRIES, ORDERED, chain, deterministic, map_tensors
from tests.gpu_kernels.targets import launches_of
from tests.gpu_kernels.wrappers import (
    body_of,
    build_and_launch,
    cuda_wrapper,
    kernels_called,
    pretended_a100,
    recording_driver,
    triton_on_cpu,
)
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples.implementations import EXPANSIONS, TINY, workload

NMS = [f"detops_nms_{step}" for step in ("key", "count", "allocate", "file", "suppress", "list")]
COUNTED = {"torchvision::nms", "detops::batched_nms", "detops::tunable_nms"}


def using(gpu_kernels):
    return inductor_detops.enable(Settings(gpu_kernels=gpu_kernels))


def ops_called(source):
    return Counter(re.findall(r"torch\.ops\.((?:torchvision|detops)\.\w+)\.default\(", body_of(source)))


def synchronisations(source):
    return len(re.findall(r"\.item\(\)|aten\.nonzero\.default\(|synchronize|empty_strided_cpu\w*\(", body_of(source)))


def call_all(ops, arguments):
    return [op(*args) for op, args in zip(ops, arguments, strict=True)]


def first_samples(entries, index=0, dtype=torch.float32):
    return [entry.op for entry in entries], [list(entry.samples(dtype))[index] for entry in entries]


@pytest.fixture(scope="module")
def every_op():
    with using("triton"):
        return cuda_wrapper(call_all, *first_samples(ENTRIES))


def test_every_op_is_its_launches_and_only_counts_are_waited_for(every_op):
    described = [launch for entry in ENTRIES for launch in launches_of(entry.name, *next(entry.samples()))]
    assert Counter(kernels_called(every_op)) == Counter(launch.kernel.__name__ for launch in described)
    assert not ops_called(every_op)
    assert synchronisations(every_op) == len(COUNTED)


def test_only_nms_with_a_count_waits():
    with using("triton"):
        source = cuda_wrapper(call_all, *first_samples([OPS_BY_NAME["detops::nms_padded"]]))
    assert kernels_called(source) == NMS
    assert synchronisations(source) == 0


def best_of_the_first(boxes, scores, flags):
    rows = torch.arange(flags.sum().item(), device=boxes.device)
    return torchvision.ops.nms(boxes[rows], scores[rows], 0.4)[:7]


def test_nms_sorts_a_count_that_depends_on_data_and_stops_at_the_rows_that_are_read():
    with using("triton"):
        source = cuda_wrapper(best_of_the_first, *chain(50), torch.arange(50) < 40)
    assert kernels_called(source) == NMS
    assert re.search(r"detops_nms_suppress_\d+\.run\(.*, min\(7, u\d+\),", source)
    with using("triton"), triton_on_cpu():
        compiled = torch.compile(best_of_the_first, fullgraph=True)
        for count in (40, 5, 0):
            assert compiled(*chain(50), torch.arange(50) < count).tolist() == list(range(0, count, 2))[:7]


def assert_launches_whole(source):
    names = []
    for compiled, written, grid, received in build_and_launch(source):
        parameters = compiled.src.fn.params
        assert grid == written[-3:] and grid[1:] == ["1", "1"]
        assert [value for value, p in zip(received, parameters, strict=True) if not p.is_constexpr] == written[:-3]
        assert not compiled.metadata.enable_fp_fusion
        names.append(compiled.name)
    return names


def test_inductor_builds_and_launches_what_it_generated():
    entries = [OPS_BY_NAME["torchvision::nms"], OPS_BY_NAME["torchvision::roi_align"]]
    with using("triton"):
        assert len(assert_launches_whole(cuda_wrapper(call_all, *first_samples(entries)))) == len(NMS) + 1


def test_an_eager_launch_reaches_the_driver(monkeypatch):
    (launch,) = launches_of("detops::paste_masks", *workload("detops::paste_masks", TINY))
    devices = []
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext(devices.append(device)))
    # Triton must not remember a kernel that was never loaded.
    launch = dataclasses.replace(launch, kernel=triton.jit(launch.kernel.fn))
    with recording_driver() as received:
        EagerHost("cuda:1").run(launch)
    assert devices == [torch.device("cuda:1")]
    assert received[:3] == [launch.programs, 1, 1]
    assert received[-len(launch.arguments) :] == list(launch.arguments.values())


@pytest.mark.slow
def test_inductor_builds_and_launches_every_kernel(every_op):
    assert len(assert_launches_whole(every_op)) >= len(ENTRIES)


def test_deterministic_mode_gets_the_ordered_backward_or_a_loud_fallback(caplog):
    entries = [*ORDERED, OPS_BY_NAME["torchvision::_roi_pool_backward"]]
    with using("triton"), deterministic(), caplog.at_level(logging.INFO, "inductor_detops.lowerings"):
        source = cuda_wrapper(call_all, *first_samples(entries))
    assert kernels_called(source) == ["detops_roi_align_ordered"] * 3
    assert [(record.detops_path, record.levelname) for record in caplog.records if hasattr(record, "detops_path")] == [
        ("Triton", "INFO"),
        ("Triton", "INFO"),
        ("decomposition", "WARNING"),
    ]


def test_stock_analysis_takes_the_rois_for_written():
    """Why the lowering declares a kernel's writes. When this fails, it may no longer need to."""
    name = "torchvision::_roi_pool_backward"
    (launch,) = launches_of(name, *workload(name, TINY))
    with pretended_a100(), torch._subclasses.FakeTensorMode() as mode:
        call = launch.kernel, map_tensors(mode.from_tensor, launch.arguments), {}
        if hasattr(triton_kernel_wrap, "identify_accessed_tensors"):
            written = [write.name for write in triton_kernel_wrap.identify_accessed_tensors(*call).read_writes.writes]
        else:  # torch 2.11
            written = triton_kernel_wrap.identify_mutated_tensors(*call)
    assert launch.writes == ("maps",)
    assert {"maps", "rois"} <= set(written)


def after_the_backbone(model, images, features, proposals):
    proposals = proposals or model.rpn(images, features)[0]
    detections, _ = model.roi_heads(features, proposals, images.image_sizes)
    return model.transform.postprocess(detections, images.image_sizes, [(512, 512)])


def mask_rcnn_wrapper(gpu_kernels, with_rpn):
    model = small_mask_rcnn()
    with torch.no_grad():
        images, _ = model.transform([photograph()])
        features = model.backbone(images.tensors)
        proposals = None if with_rpn else model.rpn(images, features)[0]
    with using(gpu_kernels):
        return cuda_wrapper(after_the_backbone, model, images, features, proposals)


with_and_without_rpn = pytest.mark.parametrize("with_rpn", [False, pytest.param(True, marks=pytest.mark.slow)])


@with_and_without_rpn
def test_mask_rcnn_calls_our_kernels_and_no_op(with_rpn):
    source = mask_rcnn_wrapper("triton", with_rpn)
    # There are two poolings, each one launch for its four levels.
    expected = {**dict.fromkeys(NMS, 1 + with_rpn), "detops_roi_align": 2, "detops_paste_masks": 1}
    assert Counter(kernels_called(source)) == expected
    assert not ops_called(source)
    assert synchronisations(source) == 1


@pytest.mark.slow
@with_and_without_rpn
def test_mask_rcnn_on_torchvision_calls_none_of_our_kernels(with_rpn):
    source = mask_rcnn_wrapper("torchvision", with_rpn)
    assert not kernels_called(source)
    # The eager kernel of batched_nms is torchvision's nms, class by class.
    assert ops_called(source) == {
        "torchvision.roi_align": 8,
        "detops.batched_nms": 1 + with_rpn,
        "detops.paste_masks": 1,
    }


def test_the_pyramid_backward_expands_too():
    with using("torchvision"):
        source = cuda_wrapper(call_all, *first_samples([OPS_BY_NAME["detops::multiscale_roi_align_backward"]]))
    assert ops_called(source) == {"torchvision._roi_align_backward": 2}
    assert synchronisations(source) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", EXPANSIONS)
def test_expansions_match_the_reference(name, dtype):
    for first, rois, *rest in OPS_BY_NAME[name].samples(dtype):
        rois[:1, 2] = torch.inf
        assert_matches(EXPANSIONS[name](first, rois, *rest), OPS_BY_NAME[name].reference(first, rois, *rest))


def pool_survivors(features, rois, scores):
    rois = rois[torchvision.ops.nms(rois[:, 1:], scores, 0.5)]
    return torchvision.ops.roi_align(features, rois, 2, 1 / 16), rois


def test_the_wrapper_runs_with_a_count_that_depends_on_data_and_backward():
    features, rois, *_ = workload("torchvision::roi_align", TINY)
    features, scores = features.requires_grad_(), torch.arange(len(rois)).float()
    with using("triton"), triton_on_cpu():
        compiled = torch.compile(pool_survivors, fullgraph=True)
        for given in (rois, rois[:1].repeat(len(rois), 1)):
            results = []
            for function in (compiled, pool_survivors):
                pooled, kept = function(features, given, scores)
                results.append((pooled.detach(), kept, *torch.autograd.grad(pooled, features, pooled.detach())))
            assert_matches(*results)
        with no_eager_kernels():
            compiled(features, rois, scores)[0].sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "dtype", "dynamic"),
    [(0, torch.float32, True), (2, torch.bfloat16, False), (-1, torch.float32, False)],
    ids=["symbolic sizes", "views in bfloat16", "empty"],
)
def test_the_wrapper_of_every_op_runs(index, dtype, dynamic):
    ops, arguments = first_samples(ENTRIES, index, dtype)
    with using("triton"), triton_on_cpu():
        compiled = torch.compile(call_all, fullgraph=True, dynamic=dynamic)
        results = compiled(ops, arguments)
        with no_eager_kernels():
            compiled(ops, arguments)
    assert_matches(results, [entry.reference(*args) for entry, args in zip(ENTRIES, arguments, strict=True)])


@pytest.mark.slow
def test_mask_rcnn_on_the_interpreted_kernels_against_eager():
    model, images = small_mask_rcnn(), [photograph(size=(128, 128))]
    with torch.no_grad():
        expected = model(images)
        with using("triton"), triton_on_cpu():
            actual, (source,) = run_and_get_code(torch.compile(model, fullgraph=True), images)
    assert len(expected[0]["boxes"]) > 0
    assert set(kernels_called(source)) == {*NMS, "detops_roi_align", "detops_paste_masks"}
    assert_same_detections(actual, expected)


def test_the_setting_is_checked():
    with pytest.raises(ValueError, match="gpu_kernels is 'cuda', but must be one of"):
        Settings(gpu_kernels="cuda")


def test_enabling_needs_no_triton():
    script = """
        import sys
        sys.modules["triton"] = None
        import torch, inductor_detops
        from inductor_detops.activation import cache_key
        from inductor_detops import lowerings
        with inductor_detops.enable():
            cache_key.cache_key(inductor_detops.Settings())
            nms = lowerings.DEFINITIONS["torchvision::nms"]
            print(lowerings.choose(nms, torch.device("cuda"), inductor_detops.Settings()).reason)
    """
    assert run_python(script) == "Triton is not installed\n"
