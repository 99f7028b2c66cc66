"""The kernels against the reference, in the interpreter, with every memory access checked."""

import dataclasses
import math
import mmap
import sys

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu_kernels import interpreter
from tests.gpu_kernels.inputs import ENTRIES, KERNELS, ORDERED, deterministic, map_tensors
from tests.gpu_kernels.interpreter import InterpreterHost, MemoryFault, interpret, interpreted
from tests.gpu_kernels.targets import launches_of
from tests.samples import DTYPES, OPS_BY_NAME, assert_matches
from tests.samples.draw import Draw
from tests.samples.implementations import TINY, workload


def table(entries, by_default):
    """Every sample in every dtype. The interpreter takes seconds for a large one, so the rest wait for test-slow."""
    return [
        pytest.param(
            entry,
            args,
            id=f"{entry}-{dtype}-{index}",
            marks=() if by_default(entry, dtype, index) else pytest.mark.slow,
        )
        for entry in entries
        for dtype in DTYPES
        for index, args in enumerate(entry.samples(dtype))
    ]


def test_the_table_covers_every_kernel():
    assert {entry.name for entry in ENTRIES} == set(KERNELS)


TAKE_LONG = {("detops::heatmap_peaks", 1), ("torchvision::_deform_conv2d_backward", 4)}


def is_quick(entry, dtype, index):
    if (entry.name, index) in TAKE_LONG or ("roi_align" in entry.name and index == 4):
        return False
    repeats_the_largest = index == 3 and entry.name in ("torchvision::nms", "detops::nms_padded")
    return index == 0 or (dtype == torch.float32 and not repeats_the_largest)


@pytest.mark.parametrize(("entry", "args"), table(ENTRIES, is_quick))
def test_matches_the_reference(entry, args):
    assert_matches(interpreted(entry.name, *args), entry.reference(*args))


@pytest.mark.parametrize(
    ("entry", "args"),
    table(ORDERED, lambda _, dtype, index: index == 0 or (dtype == torch.float32 and index not in (1, 4))),
)
def test_deterministic_backward_matches_the_reference(entry, args):
    with deterministic():
        assert_matches(interpreted(entry.name, *args), entry.reference(*args))


def test_deterministic_backward_scans_more_rois_than_one_block_and_adds_nothing_atomically(monkeypatch):
    entry, draw = OPS_BY_NAME["torchvision::_roi_align_backward"], Draw(0)
    rois = draw.rois(260, 1, 9, 9).float()
    rois[:, 1:] += 50 * (torch.arange(260) % 127 > 1)[:, None]  # Only those around each boundary are on the map.
    rois[2], rois[3, 0], rois[4, 1] = torch.tensor([0, 0, 0, 300, 300]), 0, math.inf
    args = (draw.normal(260, 2, 5, 4).float(), rois, 1.0, 5, 4, 1, 2, 9, 9, -1, True)
    monkeypatch.setattr(interpreter.BUILDER, "create_atomic_rmw", None)
    with deterministic():
        assert_matches(interpreted(entry.name, *args), entry.reference(*args))


def far_apart(tensor):
    """The same values with the first long axis ending 2³¹ elements in. The pages in between are never touched."""
    axis = next((axis for axis, size in enumerate(tensor.shape) if size > 2), None)
    if axis is None:
        return tensor
    strides = list(tensor.movedim(axis, 0).contiguous().movedim(0, axis).stride())
    strides[axis] = 2**31 // (tensor.shape[axis] - 1) + 1
    storage = torch.frombuffer(sparse_memory(2**31 * tensor.itemsize + 2**20), dtype=tensor.dtype)
    return storage.as_strided(tensor.shape, strides).copy_(tensor)


def sparse_memory(size):
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000))


@pytest.mark.skipif(sys.platform != "linux", reason="it maps far more memory than it touches")
@pytest.mark.parametrize(
    ("entry", "ordered"), [*((entry, False) for entry in ENTRIES), *((entry, True) for entry in ORDERED)], ids=str
)
def test_offsets_beyond_32_bits(entry, ordered):
    args = workload(entry.name, TINY)
    with deterministic(ordered):
        assert_matches(interpreted(entry.name, *map_tensors(far_apart, args)), entry.reference(*args))


class FarEnd(InterpreterHost):
    """Runs the last programs of each launch alone, on buffers that take no memory until they are written."""

    def empty(self, size, dtype, channels_last=False):
        return torch.frombuffer(sparse_memory(math.prod(size) * dtype.itemsize), dtype=dtype).view(size)

    def run(self, launch):
        interpret(launch.kernel, launch.programs, launch.arguments, launch.writes, only=slice(-4, None))


@pytest.mark.skipif(sys.platform != "linux", reason="it maps far more memory than it touches")
@pytest.mark.parametrize("op", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "paste_masks"])
def test_the_far_end_of_a_large_result(op):
    (entry,) = (entry for entry in ENTRIES if entry.name.endswith(f"::{op}"))
    first, boxes, *options = workload(entry.name, TINY)
    if op == "paste_masks":
        first, boxes, options = first[:1], torch.tensor([[3.0, 1, 40, 7]]), [8, 64, 1]
    expected = entry.reference(first, boxes[:1], *options)
    count = 2**31 // (expected[0] if isinstance(expected, tuple) else expected).numel() + 9
    first = first.expand(count, -1, -1, -1) if op == "paste_masks" else first
    results = KERNELS[entry.name](FarEnd(), first, boxes[:1].expand(count, -1), *options)
    assert_matches(map_tensors(lambda result: result[-1:], results), expected)


def test_an_argmax_that_names_no_cell_adds_nothing():
    grad, rois, argmax, *options = workload("torchvision::_roi_pool_backward", TINY)
    wild = argmax.clone()
    wild[0], wild[1], wild[2], argmax[:3] = options[-1] * options[-2], -7, 2**31 - 1, -1
    entry = OPS_BY_NAME["torchvision::_roi_pool_backward"]
    assert_matches(interpreted(entry.name, grad, rois, wild, *options), entry.reference(grad, rois, argmax, *options))


@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (1, 4, 0, 3), (1, 4, 3, 0)], ids=str)
@pytest.mark.parametrize("op", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_a_map_with_no_cells_is_not_read(op, shape):
    options = {"roi_align": (-1, False), "ps_roi_align": (2,)}.get(op, ())
    rois = torch.tensor([[-0.5, -1, -1, 2, 2]])
    results = interpreted(f"torchvision::{op}", torch.empty(shape), rois, 1.0, 2, 2, *options)
    pooled = results[0] if isinstance(results, tuple) else results
    assert_matches(pooled, torch.full_like(pooled, 0 if shape[0] else math.nan))


def test_offsets_that_are_not_finite():
    entry = OPS_BY_NAME["torchvision::deform_conv2d"]
    maps, weight, offset, *rest = workload(entry.name, TINY)
    offset[0, 0, 0, :4] = torch.tensor([math.inf, -math.inf, 1e30, 1e6])
    expected = entry.reference(maps, weight, offset.clamp(-1e6, 1e6), *rest)
    offset[0, 1, 1, 0], expected[0, :, 1, 0] = math.nan, math.nan
    assert_matches(interpreted(entry.name, maps, weight, offset, *rest), expected)


def test_a_weights_gradient_is_summed_over_spans_of_pixels():
    entry, draw = OPS_BY_NAME["torchvision::_deform_conv2d_backward"], Draw(0)
    shapes = [(1, 2, 23, 23), (1, 3, 23, 23), (2, 3, 1, 1), (1, 2, 23, 23), (1, 1, 23, 23), (2,)]
    args = (*(draw.normal(*shape).bfloat16() for shape in shapes), 1, 1, 0, 0, 1, 1, 1, 1, True)
    assert launches_of(entry.name, *args)[0].programs > 1
    assert_matches(interpreted(entry.name, *args), entry.reference(*args))


def test_a_modulated_sample_may_exceed_fp16():
    maps, weight, offset, mask = (torch.full((1, n, 1, 1), x).half() for n, x in [(1, 6e4), (1, 0.25), (2, 0), (1, 2)])
    args = (maps, weight, offset, mask, torch.zeros(1).half(), 1, 1, 0, 0, 1, 1, 1, 1, True)
    assert interpreted("torchvision::deform_conv2d", *args).item() == 30000


@pytest.mark.parametrize("name", ["torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward"])
def test_deform_conv2d_has_no_buffer_larger_than_its_tensors(name):
    args = workload(name, dataclasses.replace(TINY, image=(640, 640), channels=32))
    used = [value for launch in launches_of(name, *args) for value in launch.arguments.values()]
    assert max(value.numel() for value in used if torch.is_tensor(value)) == args[0].numel()


def deep_pyramid(name, levels):
    """Twelve maps, and a RoI for each of ``levels``."""
    draw, entry = Draw(0), OPS_BY_NAME[name]
    pyramid = [draw.normal(1, 2, 15 - level, 4 + level).float() for level in range(12)]
    rois = torch.tensor([0, 2.0, 3, 7, 8, 30][: 6 if "rotated" in name else 5]).repeat(len(levels), 1)
    placed = (rois, torch.tensor(levels), [1 / (1 + level / 5) for level in range(12)])
    if "backward" not in name:
        return entry, (pyramid, *placed, 2, 2, 1, True)
    extents = ([maps.shape[axis] for maps in pyramid] for axis in (2, 3))
    return entry, (draw.normal(len(levels), 2, 2, 2).float(), *placed, 1, *extents, 1, True)


PYRAMIDS = [f"detops::{op}{end}" for op in ("multiscale_roi_align", "roi_align_rotated") for end in ("", "_backward")]


@pytest.mark.parametrize("name", PYRAMIDS)
def test_a_pyramid_of_any_depth_is_one_launch(name):
    entry, args = deep_pyramid(name, [11, 0, 5, 10, 1, 12, -1, 2**32])
    assert len(launches_of(name, *args)) == 1
    assert_matches(interpreted(name, *args), entry.reference(*args))


@pytest.mark.parametrize("name", PYRAMIDS)
def test_a_roi_of_no_level_is_not_sampled(name, monkeypatch):
    entry, args = deep_pyramid(name, [-1, 12])
    for step in ("create_precise_divf", "create_atomic_rmw"):  # Finding a bin takes a division.
        monkeypatch.setattr(interpreter.BUILDER, step, None)
    assert_matches(interpreted(name, *args), entry.reference(*args))


def test_a_box_that_is_not_finite_pastes_nothing():
    entry = OPS_BY_NAME["detops::paste_masks"]
    boxes = torch.tensor([2.0, 1, 9, 7]).repeat(5, 1)
    boxes[:4].diagonal().copy_(torch.tensor([math.nan, -math.inf, math.inf, math.nan]))
    args = (torch.ones(5, 1, 3, 3), boxes, 9, 11, 1)
    assert_matches(interpreted(entry.name, *args), entry.reference(*args))


def test_the_first_of_equal_peaks_wins_and_nan_ranks_highest():
    """At its own size a map is not blended, so the ties are exact. They lie in different lanes, tiles and programs."""
    entry, maps = OPS_BY_NAME["detops::heatmap_peaks"], torch.zeros(1, 3, 90, 40)
    maps[0, 0, [17, 17, 20, 81, 70], [35, 39, 2, 35, 0]] = 1
    maps[0, 1, 0, 0], maps[0, 1, [50, 77], [36, 3]] = 1e30, math.nan
    maps[0, 2] = -1
    # A NaN spoils the pixels from two before it, whose fourth tap it is.
    assert interpreted(entry.name, maps, torch.tensor([[40.0, 90]])).tolist() == [[[35, 17], [34, 48], [0, 0]]]


def test_the_sizes_of_heatmaps_are_clamped():
    entry, maps = OPS_BY_NAME["detops::heatmap_peaks"], Draw(0).normal(3, 1, 5, 6).float()
    sizes = torch.tensor([[math.nan, 7.9], [0, -3], [9.5, -math.inf]])
    expected = entry.reference(maps, torch.tensor([[1.0, 7], [1, 1], [9, 1]]))
    assert_matches(interpreted(entry.name, maps, sizes), expected)


@triton.jit
def copy(source, target, step, shift):
    tl.store(target + tl.program_id(0) * step, tl.load(source + tl.program_id(0) + shift))


@pytest.mark.parametrize(
    ("step", "shift", "writes", "message"),
    [(1, 1, ["target"], "outside"), (0, 0, ["target"], "a race on target"), (1, 0, [], "does not declare")],
)
def test_the_memory_check_finds_faults(step, shift, writes, message):
    arguments = {"source": torch.ones(9)[:4], "target": torch.zeros(4), "step": step, "shift": shift}
    with pytest.raises(MemoryFault, match=message):
        interpret(copy, 4, arguments, writes)
