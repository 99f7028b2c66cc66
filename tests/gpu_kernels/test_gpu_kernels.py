"""The kernels on a real GPU, without Inductor. This file needs only torch 2.11, triton 3.6 and pytest."""

import importlib.util

import pytest
import torch

from inductor_detops.kernels.triton.host import EagerHost
from inductor_detops.ops.inputs import SMALL
from tests.gpu_kernels.inputs import ENTRIES, KERNELS, ORDERED, chain, channels_last, deterministic, map_tensors, moved
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples.draw import Draw
from tests.samples.implementations import DECOMPOSITIONS, TINY, workload

pytestmark = pytest.mark.gpu


def reference(name, *args):
    has_torchvision = importlib.util.find_spec("torchvision") is not None
    return (OPS_BY_NAME[name].reference if has_torchvision else DECOMPOSITIONS[name])(*args)


def on(gpu, name, *args):
    return map_tensors(torch.Tensor.cpu, KERNELS[name](EagerHost(gpu), *moved(args, gpu)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("entry", "ordered"), [*((entry, False) for entry in ENTRIES), *((entry, True) for entry in ORDERED)], ids=str
)
def test_the_table(gpu, entry, ordered, dtype):
    samples = list(entry.samples(dtype))
    # Nearly every sample is a build of its own, of about a second.
    for index, args in enumerate(samples if dtype == torch.float32 else samples[:1]):
        with deterministic(ordered):
            actual = on(gpu, entry.name, *args)
        assert_matches(actual, reference(entry.name, *args), f"sample {index}")


@pytest.mark.parametrize("name", KERNELS)
def test_an_input_that_fills_the_gpu(gpu, name):
    """Many programs at once and several runs, which is when a race shows."""
    args = workload(name, SMALL)
    expected = reference(name, *args)
    for laid_out in (args, channels_last(args)) * 3:
        assert_matches(on(gpu, name, *laid_out), expected)


def test_a_chain_of_more_blocks_than_fit_on_the_gpu(gpu):
    boxes, scores = chain(400_001)
    boxes[0] -= 100  # Now the last box of each block suppresses the first of the next.
    module = torch.get_device_module(gpu)
    module.reset_peak_memory_stats(gpu)
    before = module.memory_allocated(gpu)
    assert on(gpu, "torchvision::nms", boxes, scores, 0.4).tolist() == [0, *range(1, len(boxes), 2)]
    assert module.max_memory_allocated(gpu) - before < 100 * len(boxes)


def test_equal_scores(gpu):
    boxes = (chain(1500)[0] * torch.tensor([1, 1, 0, 1])).repeat(2, 1)
    boxes[:, 2] = boxes[:, 0] + 0.5
    assert on(gpu, "torchvision::nms", boxes, torch.ones(3000), 0.5).tolist() == list(range(1500))


@pytest.mark.parametrize("sampling_ratio", [2, -1])
def test_deterministic_backward(gpu, sampling_ratio):
    draw, name = Draw(0), "torchvision::_roi_align_backward"
    grad, rois = draw.normal(512, 256, 7, 7).float(), draw.rois(512, 1, 152, 200).float()
    with deterministic():
        first, second = (on(gpu, name, grad, rois, 0.25, 7, 7, 1, 256, 38, 50, sampling_ratio, False) for _ in range(2))
    assert torch.equal(first, second)
    assert_matches(first[:, :4], reference(name, grad[:, :4], rois, 0.25, 7, 7, 1, 4, 38, 50, sampling_ratio, False))


@pytest.mark.parametrize("name", ["torchvision::roi_align", "detops::paste_masks"])
def test_more_than_two_billion_elements(gpu, name):
    if torch.get_device_module(gpu).mem_get_info(gpu)[0] < 6 * 2**30:
        pytest.skip("it needs 6 GiB of free GPU memory")
    first, boxes, *options = workload(name, TINY)
    first, boxes = first[:1].half(), boxes[:1]
    expected = reference(name, first, boxes, *options)
    count = 2**31 // expected.numel() + 9
    many = first.to(gpu).expand(count, -1, -1, -1) if "paste" in name else first.to(gpu)
    result = KERNELS[name](EagerHost(gpu), many, boxes.to(gpu).expand(count, -1), *options)
    assert_matches(result[-1:].cpu(), expected)
