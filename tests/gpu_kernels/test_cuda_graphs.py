"""Where Inductor's CUDA wrapper waits for the GPU, and what it hands to the partitions that a CUDA graph records."""

import re

import pytest
import torch
from torchvision.ops import nms

import inductor_detops
from inductor_detops import Settings
from inductor_detops.ops import nms_padded
from inductor_detops.zoo.detectors import build_detector
from tests import detectors
from tests.detectors import photograph
from tests.gpu_kernels.wrappers import captured, cuda_wrapper, waits_in
from tests.samples.implementations import TINY, workload


def wrapper(function, *args, gpu_kernels="triton", **options):
    with inductor_detops.enable(Settings(gpu_kernels=gpu_kernels)):
        return cuda_wrapper(function, *args, **options)


def assert_can_be_recorded(source):
    """Returns the partitions' code."""
    partitions = captured(source)
    counts = set(re.findall(r"(u\d+) = ", "\n".join(waits_in(source))))
    nothings = set(re.findall(r"^ *(\w+) = None$", source, re.M))
    assert partitions
    for code, arguments in partitions:
        assert not waits_in(source, code) and not re.search(r"\.item\(\)|= torch\.ops\.detops\.|_cpu\w*\(", code), code
        assert not nothings & set(arguments)
        assert not counts & set(arguments), "each count would record another graph"
    return "\n".join(code for code, _ in partitions)


FAMILIES = ["ssd", *(pytest.param(name, marks=pytest.mark.slow) for name in ("retinanet", "fcos", "faster_rcnn"))]
FAMILIES += [pytest.param(name, marks=pytest.mark.slow) for name in ("mask_rcnn", "keypoint_rcnn")]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["one size", "any size"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_detector_is_one_cuda_graph_and_one_wait(family, dynamic):
    model = getattr(detectors, f"small_{family}")()
    source = wrapper(model, [photograph("coffee")], dynamic=dynamic, cuda_graphs=True)
    code = assert_can_be_recorded(source)
    assert len(captured(source)) == 1 and len(waits_in(source)) == 1
    for call in (r"\.convolution(\.default)?\(", r"detops_(?!paste)\w+\.run\("):
        assert len(re.findall(call, code)) == len(re.findall(call, source)) > 0


@pytest.mark.slow
def test_mask_rcnn_at_full_size_waits_once_an_image():
    model, images = build_detector("maskrcnn_resnet50_fpn"), [photograph("coffee"), photograph()]
    source = wrapper(model.half(), [image.half() for image in images], cuda_graphs=True)
    assert_can_be_recorded(source)
    assert len(captured(source)) == 1 and len(waits_in(source)) == len(images)


@pytest.mark.slow
def test_mask_rcnn_waits_once_without_cuda_graphs_and_its_padded_form_never():
    model, images = detectors.small_mask_rcnn(), [photograph("coffee")]
    assert len(waits_in(wrapper(model, images))) == 1
    program = inductor_detops.export(model, images, padded=True, fixed_size=True)
    source = wrapper(program.module(check_guards=False), images)
    assert "detops_paste_masks" in source and not waits_in(source)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["retinanet", "keypoint_rcnn"])
def test_a_detector_on_the_fallbacks(family):
    model = getattr(detectors, f"small_{family}")()
    source = wrapper(model, [photograph("coffee")], gpu_kernels="torchvision", cuda_graphs=True)
    assert "extern_kernels.convolution(" in assert_can_be_recorded(source)


def test_what_a_count_sizes_is_not_recorded():
    def survivors(boxes, scores):
        kept = boxes[nms(boxes.exp(), scores, 0.5)]
        return kept, kept.sum(0)

    source = wrapper(survivors, *workload("torchvision::nms", TINY)[:2], cuda_graphs=True)
    assert "detops_nms" in assert_can_be_recorded(source) and len(waits_in(source)) == 1


@pytest.mark.parametrize("gpu_kernels", ["triton", "torchvision"])
def test_a_fallback_that_waits_is_not_recorded_but_our_kernel_is(gpu_kernels):
    def fixed_shapes(boxes, scores, maps, sizes):
        keep, count = nms_padded(boxes.exp(), scores, 0.5, output_size=9)
        return keep + count, torch.ops.detops.heatmap_peaks(maps.exp(), sizes) * 2

    args = *workload("torchvision::nms", TINY)[:2], *workload("detops::heatmap_peaks", TINY)
    source = wrapper(fixed_shapes, *args, gpu_kernels=gpu_kernels, cuda_graphs=True)
    code = assert_can_be_recorded(source)
    assert ("detops_nms" in code) == ("detops_heatmap" in code) == (gpu_kernels == "triton")
    assert source.count("= torch.ops.detops.") == (0 if gpu_kernels == "triton" else 2)
