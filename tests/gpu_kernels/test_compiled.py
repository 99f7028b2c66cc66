"""Every kernel through Triton's real compiler, for GPUs that are not there. Run with ``-rP`` to see the registers."""

import dataclasses
import re

import pytest
import torch

from inductor_detops.kernels.triton.common import ROWS_AXIS
from inductor_detops.ops.inputs import FULL
from tests.gpu_kernels.inputs import ENTRIES, KERNELS, ORDERED, channels_last, deterministic, map_tensors
from tests.gpu_kernels.targets import TARGETS, check_types, compile_for, launches_of, usage_of
from tests.samples.implementations import workload

# The channels and bins decide a kernel's tile. The other sizes are run-time arguments.
DEFAULT = dataclasses.replace(FULL, image=(128, 208), boxes=100, rois=10, masks=3)

# These ops launch no kernel that another does not, though they specialise it in their own way.
VARIANTS = {"torchvision::nms", "detops::batched_nms", "torchvision::roi_align", "torchvision::_roi_align_backward"}
VARIANTS |= {"detops::tunable_nms", "detops::masked_nms"}
CALLS = [*((entry.name, False) for entry in ENTRIES), *((entry.name, True) for entry in ORDERED)]


def distinct_launches(name, ordered, change=lambda args: args):
    """One level stands for a pyramid."""
    with deterministic(ordered):
        launches = launches_of(name, *change(workload(name, DEFAULT)))
    return list({(launch.kernel, launch.writes): launch for launch in launches}.values())


def assert_fits_in_registers(launches, target):
    assert launches
    for launch in launches:
        compiled = compile_for(launch, TARGETS[target])
        usage = usage_of(compiled)
        print(
            f"{launch.kernel.__name__} for {target}: {usage.registers} registers, {usage.spilled_bytes} bytes spilled"
        )
        assert compiled.kernel.startswith(b"\x7fELF")
        assert usage.spilled_bytes == 0
        assert compiled.metadata.shared <= 48 * 1024


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "ordered"), [pytest.param(*call, marks=pytest.mark.slow if call[0] in VARIANTS else ()) for call in CALLS]
)
def test_compiles_with_no_spills(name, ordered, target):
    assert_fits_in_registers(distinct_launches(name, ordered), target)


def features_in(dtype):
    return lambda args: (map_tensors(lambda tensor: tensor.to(dtype), args[0]), *args[1:])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "ordered"), CALLS)
def test_other_layouts_and_dtypes_compile(name, ordered, target):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        launches = distinct_launches(name, ordered, lambda args, dtype=dtype: channels_last(features_in(dtype)(args)))
        assert_fits_in_registers(launches, target)
    for launch in distinct_launches(name, ordered, features_in(torch.float64)):
        assert compile_for(launch, TARGETS[target]).kernel.startswith(b"\x7fELF")


@pytest.mark.parametrize(("name", "ordered"), CALLS)
def test_integers_may_be_constant_or_64_bits_wide(name, ordered):
    """Triton folds an argument that equals 1, and Inductor widens a size that it cannot bound."""
    for launch in distinct_launches(name, ordered):
        run_time = {parameter.name for parameter in launch.kernel.params if not parameter.is_constexpr}
        ones = {key: 1 for key, value in launch.arguments.items() if key in run_time and isinstance(value, int)}
        assert check_types(dataclasses.replace(launch, arguments=launch.arguments | ones), wide_integers=False)
        assert check_types(launch, wide_integers=True)


@pytest.mark.parametrize("layout", ["NCHW", "channels-last"])
@pytest.mark.parametrize("name", ["detops::multiscale_roi_align", "torchvision::roi_pool"])
def test_lanes_run_along_the_contiguous_axis(name, layout):
    (launch,) = distinct_launches(name, False, channels_last if layout == "channels-last" else lambda args: args)
    code = compile_for(launch, TARGETS["sm_80"]).asm["ttgir"]
    layouts = set(re.findall(r"tt\.load .* tensor<\d+x\d+x!tt\.ptr<f32>, (#\w+)>", code))
    fastest = {re.search(rf"{name} = .*order = \[(\d)", code)[1] for name in layouts}
    assert fastest == {str(ROWS_AXIS.value if layout == "NCHW" else 1 - ROWS_AXIS.value)}


def test_the_iou_has_no_fused_or_approximate_operation():
    *_, suppress, _ = distinct_launches("detops::nms_padded", False)
    operations = set(
        re.findall(r"\b(?:fma|div|mul|add|sub|rcp)\.[\w.]*f32", compile_for(suppress, TARGETS["sm_80"]).asm["ptx"])
    )
    # ptxas fuses only those that name no rounding mode.
    assert operations == {"div.rn.f32", "mul.rn.f32", "add.rn.f32", "sub.rn.f32"}


@pytest.mark.filterwarnings("error:Value .* exceeds the maximum bitwidth")  # The interpreter allows such a shift.
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.uint8], ids=str)
def test_nms_takes_classes_of_any_dtype(dtype):
    launches = distinct_launches("detops::batched_nms", False, lambda args: (*args[:2], args[2].to(dtype), args[3]))
    assert all(check_types(launch, wide_integers=False) for launch in launches)


def test_every_kernel_is_among_those_compiled_by_default():
    def kernels(calls):
        return {launch.kernel for call in calls for launch in distinct_launches(*call)}

    assert {name for name, _ in CALLS} == set(KERNELS)
    assert kernels(call for call in CALLS if call[0] not in VARIANTS) == kernels(CALLS)
