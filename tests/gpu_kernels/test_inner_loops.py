"""What the compiler leaves in the loops where the RoI kernels and the deformable convolution spend their time."""

import itertools
import re

import pytest
import torch

from tests.gpu_kernels.inputs import KERNELS, channels_last, map_tensors
from tests.gpu_kernels.targets import TARGETS, RecordingHost, compile_for, launches_of
from tests.gpu_kernels.test_compiled import DEFAULT, assert_fits_in_registers, features_in
from tests.samples.implementations import workload

LAYOUTS = {"NCHW": lambda tree: tree, "channels-last": channels_last}


def loop_bodies(ttgir):
    return "\n".join(match[2] for match in re.finditer(r"(?ms)^( +)[^\n]*scf\.for (.*?)^\1\}", ttgir))


def repeated_instructions(ptx):
    """Those between a label and a later branch to it."""
    labels = {match[1]: match.end() for match in re.finditer(r"(?m)^(\$L__BB\w+):", ptx)}
    return "\n".join(ptx[labels[match[1]] : match.start()] for match in re.finditer(r"bra\S*\s+(\$L__BB\w+)", ptx))


def assert_threads_exchange_nothing_in_loops(ptx):
    repeated = repeated_instructions(ptx)
    assert re.search(r"\b(ld|atom|red)\.global", repeated)
    assert not re.findall(r"\bbar(?:rier)?\.\w+|\.shared|\bshfl", repeated)


def assert_samples_without_barriers(launch, target, is_unrolled):
    code = compile_for(launch, TARGETS[target]).asm
    loops = loop_bodies(code["ttgir"])
    assert re.search(r"load|atomic_rmw", loops)
    assert not re.findall(r"convert_layout|barrier|local_\w+|tt\.reduce", loops)
    if "ptx" in code and not is_unrolled:
        assert_threads_exchange_nothing_in_loops(code["ptx"])


def mixes():
    """The sums of a backward are ours to lay out, so only its gradient varies."""
    for op, target, dtype, ratio in itertools.product(
        ["multiscale_roi_align", "roi_align_rotated"], TARGETS, [torch.float32, torch.float16], [0, 2]
    ):
        for end, given, result in [
            *itertools.product([""], LAYOUTS, LAYOUTS),
            *itertools.product(["_backward"], LAYOUTS, ["channels-last"]),
        ]:
            quick = (target, dtype, ratio) == ("sm_90", torch.float32, 0) and ("rotated" not in op or end)
            name = f"detops::{op}{end}"
            yield pytest.param(name, given, result, target, dtype, ratio, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "given", "result", "target", "dtype", "ratio"), list(mixes()), ids=str)
def test_roi_align_samples_with_no_layout_conversion_or_barrier(name, given, result, target, dtype, ratio):
    *args, _, aligned = LAYOUTS[given](features_in(dtype)(workload(name, DEFAULT)))
    host = RecordingHost()
    host.wants_channels_last = lambda: result == "channels-last"
    KERNELS[name](host, *args, ratio, aligned)
    (launch,) = host.launches
    assert_samples_without_barriers(launch, target, is_unrolled=ratio > 0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", ["ps_roi_align", "ps_roi_pool"])
def test_position_sensitive_ops_do_so_too(op, layout):
    (launch,) = launches_of(f"torchvision::{op}", *LAYOUTS[layout](workload(f"torchvision::{op}", DEFAULT)))
    assert_samples_without_barriers(launch, "sm_90", is_unrolled="align" in op)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["torchvision::_ps_roi_align_backward", "torchvision::_ps_roi_pool_backward"])
def test_their_backward_moves_nothing_between_threads(name, layout):
    """Its loops convert between two spellings of one layout, which takes no instruction. So the PTX decides."""
    (launch,) = launches_of(name, *LAYOUTS[layout](workload(name, DEFAULT)))
    assert_threads_exchange_nothing_in_loops(compile_for(launch, TARGETS["sm_90"]).asm["ptx"])


def test_a_channels_last_pyramid_is_read_and_added_to_in_vectors():
    for name, access in [("multiscale_roi_align", "ld"), ("multiscale_roi_align_backward", "(?:atom|red)")]:
        *args, _, aligned = channels_last(workload(f"detops::{name}", DEFAULT))
        (launch,) = launches_of(f"detops::{name}", *args, 0, aligned)
        repeated = repeated_instructions(compile_for(launch, TARGETS["sm_90"]).asm["ptx"])
        accesses = re.findall(rf"\b{access}\.global\S*", repeated)
        assert accesses and all(".v4." in each for each in accesses)


@pytest.fixture
def matmul_precision():
    before = torch.get_float32_matmul_precision()
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    "name", ["torchvision::deform_conv2d", pytest.param("torchvision::_deform_conv2d_backward", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [
        (torch.float16, "highest", {"f32.f16.f16"}),
        pytest.param(torch.bfloat16, "high", {"f32.bf16.bf16"}, marks=pytest.mark.slow),
        (torch.float32, "high", {"f32.tf32.tf32"}),
        (torch.float32, "highest", set()),
    ],
    ids=str,
)
def test_deform_conv2d_uses_tensor_cores_where_it_may(name, dtype, precision, expected, matmul_precision):
    matmul_precision(precision)
    launches = launches_of(name, *map_tensors(lambda tensor: tensor.to(dtype), workload(name, DEFAULT)))
    assert launches
    for launch in launches:
        ptx = compile_for(launch, TARGETS["sm_90"]).asm["ptx"]
        assert set(re.findall(r"mma\S*?\.(f(?:32|16)\.\w+\.\w+)", ptx)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward"])
def test_deform_conv2d_on_tensor_cores_has_no_spills(name, dtype, target, matmul_precision):
    matmul_precision("high")
    args = map_tensors(lambda tensor: tensor.to(dtype), workload(name, DEFAULT))
    assert_fits_in_registers(launches_of(name, *args), target)
