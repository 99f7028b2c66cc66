"""The two autocast passes, on Dynamo's graphs and on export's, for each device."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import inductor_detops
from inductor_detops import Settings
from inductor_detops.activation.inductor_hooks import run_passes
from inductor_detops.passes.insert_casts import insert_casts
from inductor_detops.passes.nodes import op_calls, value_of
from inductor_detops.passes.remove_casts import remove_casts
from tests.samples import OPS, assert_matches

every_device = pytest.mark.parametrize("device", ["cpu", "cuda", "xpu"])
bf16, f16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True, scope="module")
def _enabled():
    with inductor_detops.enable():
        yield


def listing(module):
    """Each call with its tensor arguments and its dtype."""
    lines = []
    for node in module.graph.nodes:
        if node.op == "call_function" and "_assert" not in node.name and value_of(node) is not None:
            values = [value for value in tree_leaves(value_of(node)) if torch.is_tensor(value)]
            dtypes = ", ".join(str(value.dtype).removeprefix("torch.") for value in values)
            lines += [f"{node.name}({', '.join(map(str, node.all_input_nodes))}): {dtypes}"] if values else []
    return "\n".join(lines)


class Pool(torch.nn.Module):
    def forward(self, features, rois):
        pooled, argmax = torch.ops.torchvision.roi_pool(features, rois, 1.0, 2, 2)
        return pooled.neg(), argmax


def exported(device, module=None):
    with FakeTensorMode():
        inputs = torch.empty(1, 4, 8, 8, dtype=bf16, device=device), torch.empty(3, 5, dtype=f16, device=device)
    return torch.export.export(module or Pool(), inputs).graph_module, inputs


def post_grad(device, settings):
    module, inputs = exported(device)
    run_passes([insert_casts], settings, module)
    with inputs[0].fake_mode:
        return make_fx(module, select_decomp_table())(*inputs)


@every_device
def test_casts_are_inserted_in_exports_graph(device):
    module, _ = exported(device)
    for _ in range(2):
        run_passes([insert_casts], Settings(), module)
        assert_expected_inline(
            listing(module),
            """\
to_dtype(features): float32
to_dtype_2(rois): float32
roi_pool(to_dtype, to_dtype_2): float32, int32
getitem(roi_pool): float32
to_dtype_1(getitem): bfloat16
getitem_1(roi_pool): int32
neg(to_dtype_1): bfloat16""",
        )


@every_device
def test_the_casts_of_features_are_removed_where_our_kernel_runs(device):
    settings = Settings(gpu_kernels="triton")
    module = post_grad(device, settings)
    run_passes([remove_casts], settings, module)
    assert_expected_inline(
        listing(module),
        """\
convert_element_type_1(arg1_1): float32
roi_pool(arg0_1, convert_element_type_1): bfloat16, int32
getitem(roi_pool): bfloat16
getitem_1(roi_pool): int32
neg(getitem): bfloat16""",
    )


@pytest.mark.parametrize("device", ["cuda", "xpu"])
def test_the_casts_stay_where_torchvisions_kernel_runs(device):
    settings = Settings(gpu_kernels="torchvision")
    module = post_grad(device, settings)
    before = listing(module)
    run_passes([remove_casts], settings, module)
    assert listing(module) == before


def test_a_widening_stays_if_its_result_is_read_in_fp32():
    def pool(features, rois):
        return torch.ops.torchvision.roi_align(features.float(), rois, 1.0, 2, 2, 2, False)

    module = make_fx(pool, select_decomp_table(), tracing_mode="fake")(
        torch.ones(1, 1, 4, 4, dtype=bf16), torch.zeros(1, 5)
    )
    before = listing(module)
    run_passes([remove_casts], Settings(), module)
    assert listing(module) == before


def test_casts_are_inserted_inside_exports_autocast_region():
    class UnderAutocast(Pool):
        def forward(self, *inputs):
            with torch.autocast("cpu"):
                return super().forward(*inputs)

    module, _ = exported("cpu", UnderAutocast())
    run_passes([insert_casts], Settings(), module)
    (region,) = module.children()
    (call,) = op_calls(region)
    assert [value_of(node).dtype for node in call.node.all_input_nodes] == [torch.float32] * 2


def test_casts_are_inserted_in_dynamos_graph():
    def backend(module, _):
        run_passes([insert_casts], Settings(), module)
        assert_expected_inline(
            listing(module),
            """\
to_dtype(l_scores_): float32
nms(l_boxes_, to_dtype): int64""",
        )
        return module

    def suppress(boxes, scores):
        return torch.ops.torchvision.nms(boxes, iou_threshold=0.5, scores=scores)

    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 4]])
    assert torch.compile(suppress, backend=backend)(boxes, torch.tensor([0.1, 0.2], dtype=f16)).tolist() == [1]


@pytest.mark.parametrize("entry", [entry for entry in OPS if "mask_inter" not in entry.name], ids=repr)
@pytest.mark.parametrize("dtype", [bf16, f16], ids=str)
def test_after_the_pass_an_op_sees_one_dtype_and_gives_the_same(entry, dtype):
    op = entry.op

    def backend(module, _):
        run_passes([insert_casts], Settings(), module)
        (call,) = op_calls(module)
        seen.append({value_of(node).dtype for name in call.op.policy.floating for node in call.tensors(name)})
        return module

    for arguments in list(entry.samples(dtype))[:2]:
        torch.compiler.reset()
        seen = []
        with torch.autocast("cpu", dtype):
            result = torch.compile(lambda *given: op(*given), backend=backend, fullgraph=True)(*arguments)
        assert seen == [{torch.float32}]
        assert_matches(result, entry.reference(*arguments))


def test_a_setting_overrides_one_ops_policy_whatever_the_options():
    def pool(features, rois):
        options = (1.0, 2, 2, 2, False)
        return torch.ops.torchvision.roi_align(features, rois, *options), torch.ops.torchvision.roi_pool(
            features, rois, 1.0, 2, 2
        )[0]

    features, rois = (
        torch.randn(1, 8, 8, 8, generator=torch.Generator().manual_seed(0)),
        torch.tensor([[0, 0.7, 1.3, 6.1, 5.9]]),
    )
    with inductor_detops.enable(Settings(feature_dtypes={"roi_align": bf16})):
        aligned, pooled = torch.compile(pool, options={"pre_grad_custom_pass": None})(features, rois)
    assert aligned.dtype == torch.float32
    assert_matches(aligned.to(bf16), pool(features.to(bf16), rois)[0])
    assert torch.equal(aligned, aligned.to(bf16).float())
    assert torch.equal(pooled, pool(features, rois)[1])


def test_a_graph_with_no_fake_values_is_left_as_it_is():
    module = torch.fx.symbolic_trace(Pool())
    before = module.code
    run_passes([insert_casts], Settings(), module)
    assert module.code == before
