"""Every op of the sample table outside Inductor: its checks, its fake kernel, its eager result and its derivatives."""

import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

import inductor_detops
from inductor_detops.ops.definition import DEFINITIONS
from tests.compiling import profiled
from tests.samples import DTYPES, OPS, OPS_BY_NAME, assert_matches
from tests.samples.implementations import TINY, workload

every_op = pytest.mark.parametrize("entry", OPS, ids=repr)


@pytest.fixture(autouse=True, scope="module")
def _enabled():
    with inductor_detops.enable():
        yield


def _faked(arguments):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    return mode, tree_map_only(torch.Tensor, lambda tensor: mode.from_tensor(tensor, static_shapes=True), arguments)


def _stock_kernel_computes_in_half(entry, arguments):
    dtypes = {value.dtype for value in tree_leaves(arguments) if torch.is_tensor(value) and value.is_floating_point()}
    return dtypes == {torch.float16} and entry.name.startswith("torchvision") and not entry.name.endswith("nms")


def test_the_table_and_the_policy_cover_the_same_ops():
    assert set(OPS_BY_NAME) == {name for name, op in DEFINITIONS.items() if op.sample}
    for entry in OPS:
        policy = DEFINITIONS[entry.name].policy
        tensors = {argument.name for argument in entry.op._schema.arguments if "Tensor" in str(argument.type)}
        assert {*policy.floating, *policy.indices} == tensors


@pytest.mark.parametrize(
    "entry", [pytest.param(e, marks=[pytest.mark.slow] * ("_deform" in e.name)) for e in OPS], ids=repr
)
def test_opcheck(entry):
    arguments = list(next(entry.samples()))
    for index in entry.differentiable:
        arguments[index] = tree_map_only(torch.Tensor, lambda t: t.clone().requires_grad_(), arguments[index])
    torch.library.opcheck(entry.op, tuple(arguments))


@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_fake_kernel_has_the_shapes_and_dtypes_of_the_result(entry, dtype):
    for arguments in entry.samples(dtype):
        mode, fakes = _faked(arguments)
        with mode:
            predicted = entry.op(*fakes)
        for fake, real in zip(tree_leaves(predicted), tree_leaves(entry.reference(*arguments)), strict=True):
            assert fake.dtype == real.dtype
            for size, actual in zip(fake.shape, real.shape, strict=True):
                bounds = None if isinstance(size, int) else mode.shape_env.var_to_range[size.node.expr]
                assert size == actual if bounds is None else (bounds.lower, bounds.upper) == (0, len(arguments[0]))


def _in_eager(entry, dtype):
    builds_a_kernel = bool(DEFINITIONS[entry.name].header) and dtype != torch.float32
    return pytest.param(entry, dtype, marks=[pytest.mark.slow] * builds_a_kernel, id=f"{dtype}-{entry}")


@pytest.mark.parametrize(("entry", "dtype"), [_in_eager(entry, dtype) for dtype in DTYPES for entry in OPS])
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_eager_matches_the_reference(entry, dtype, autocast):
    compared = 0
    for index, arguments in enumerate(entry.samples(dtype)):
        if autocast or not _stock_kernel_computes_in_half(entry, arguments):
            with torch.autocast("cpu", enabled=autocast), torch.inference_mode(index % 2 == 1):
                result = entry.op(*arguments)
            assert_matches(result, entry.reference(*arguments), f"sample {index}")
            compared += 1
    assert compared


@pytest.mark.parametrize(
    "entry", [e for e in OPS if e.name.startswith("torchvision::") and "::_" not in e.name], ids=repr
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_eager_calls_that_work_without_the_package_are_unchanged(entry, dtype):
    arguments = next(entry.samples(torch.float32 if entry.name.endswith("nms") else dtype))
    with profiled() as names:
        ours = entry.op(*arguments)
    assert not {"aten::bmm", "aten::einsum", "aten::gather", "aten::index"} & names  # Of the decompositions.
    with inductor_detops.enable():
        inductor_detops.disable()
        torch.testing.assert_close(ours, entry.op(*arguments), rtol=0, atol=0, equal_nan=True)


@every_op
def test_the_sample_of_its_definition(entry):
    arguments = workload(entry.name, TINY)
    assert_matches(entry.op(*arguments), entry.reference(*arguments))


def _error_of(entry, arguments):
    try:
        entry.op(*arguments)
    except Exception as error:
        return error


@every_op
def test_bad_arguments_get_eagers_own_error_and_are_named_at_trace_time(entry):
    bad = [arguments for arguments, _ in entry.bad_samples()]
    with inductor_detops.enable():
        inductor_detops.disable()
        # The others would end the process, or are not checked at all.
        stock = [DEFINITIONS[entry.name].stock_kernel_checks(*given) and _error_of(entry, given) for given in bad]
    assert any(stock) == (entry.name.startswith("torchvision::") and "backward" not in entry.name)
    for (arguments, message), theirs in zip(entry.bad_samples(), stock, strict=True):
        ours = _error_of(entry, arguments)
        if theirs:
            assert (type(ours), str(ours)) == (type(theirs), str(theirs))
        assert re.search(message, str(ours.__context__ if theirs else ours))
        mode, fakes = _faked(arguments)
        with mode, pytest.raises(RuntimeError, match=message):
            entry.op(*fakes)


@pytest.mark.parametrize("entry", [entry for entry in OPS if "roi" in entry.name], ids=repr)
def test_eager_survives_the_rois_that_torchvision_trusts(entry):
    first, rois, *rest = next(entry.samples())
    rois[1, 2], rois[2, 3] = torch.nan, torch.inf
    assert_matches(entry.op(first, rois, *rest), entry.reference(first, rois, *rest))
    rois[3, 0] = 5
    with pytest.raises(RuntimeError, match=r"rois\[3\] has batch index 5"):
        entry.op(first, rois, *rest)


@pytest.mark.parametrize("name", ["torchvision::_roi_pool_backward", "torchvision::_ps_roi_align_backward"])
def test_eager_takes_channels_last_indices(name):
    entry = OPS_BY_NAME[name]
    grad, rois, indices, *rest = next(entry.samples())
    result = entry.op(grad, rois, indices.contiguous(memory_format=torch.channels_last), *rest)
    assert_matches(result, entry.reference(grad, rois, indices, *rest))


def test_eager_roi_align_of_a_roi_that_is_inverted_along_one_axis():
    rois = torch.tensor([[0.0, 6, 1, 1, 6], [0, 1, 1, 6, 6]])
    pooled = torch.ops.torchvision.roi_align(torch.ones(1, 1, 8, 8), rois, 1.0, 2, 2, -1, True)
    torch.testing.assert_close(pooled.flatten(), torch.tensor([0.0] * 4 + [1.0] * 4))


@pytest.mark.parametrize("entry", [entry for entry in OPS if entry.differentiable], ids=repr)
@pytest.mark.parametrize("sample", [0, 2])
def test_first_and_second_derivatives(entry, sample):
    function, values = entry.as_function(list(entry.samples(torch.float64))[sample], entry.op)
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(function, values, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, values, fast_mode=True)
