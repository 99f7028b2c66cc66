"""``inductor_detops.compile`` acts on its model alone."""

import copy
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torchvision.ops import batched_nms, roi_align

import inductor_detops
from inductor_detops import Settings
from inductor_detops.activation import scoped_backend
from inductor_detops.testing import assert_one_graph
from tests.compiling import graphs_at_most, no_eager_kernels, run_and_list_kernels, run_python
from tests.detectors import assert_same_detections, photograph, small_mask_rcnn

BOXES = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30], [0, 0, 10, 10]])
INPUTS = BOXES, torch.tensor([0.9, 0.8, 0.7, 0.6]), torch.tensor([0, 0, 0, 1])

# What a process does with torch and torchvision besides running a detector. It does not name this package.
OTHER_WORK = """
import hashlib, re, torch, torchvision
from torch._inductor.graph import GraphLowering

def other_work():
    seen, graphs = [], []
    torch.manual_seed(0)
    resnet, image = torchvision.models.resnet18().eval(), torch.rand(1, 3, 32, 32)
    with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
        torch._dynamo.eval_frame.reset_code(type(resnet).forward.__code__)
        GraphLowering.save_output_code = seen.append
        torch.compile(resnet, dynamic=False)(image)
        GraphLowering.save_output_code = None
    (code,) = seen
    code = re.sub(r"(?m)^# AOT ID.*", "", code)

    torch.compile(lambda x: x.cos() * x.sum().item(), backend=lambda graph, _: graphs.append(graph) or graph)(image)

    features, rois = torch.rand(1, 4, 8, 8, requires_grad=True), torch.tensor([[0.0, 2, 2, 8, 8]])
    (gradient,) = torch.autograd.grad(torchvision.ops.ps_roi_pool(features, rois, 2).sum(), features)
    try:
        refusal = torchvision.ops.nms(rois[:, 1:].bfloat16(), rois[:, 0].bfloat16(), 0.5)
    except RuntimeError as error:
        refusal = error
    return repr((hashlib.sha256(code.encode()).hexdigest(), len(graphs), bool(gradient[:, :, 7].any()), str(refusal)))
"""


@pytest.fixture(autouse=True)
def _fresh():
    inductor_detops.disable()
    torch.compiler.reset()


def suppress(boxes, scores, classes):
    rows = torch.where(scores > 0.1)[0]
    return batched_nms(boxes[rows], scores[rows], classes[rows], 0.5)


@pytest.mark.slow
@torch.no_grad()
def test_other_work_is_as_without_the_package_after_a_detector_and_beside_it():
    without = run_python(OTHER_WORK + "print(other_work()); import sys; assert 'inductor_detops' not in sys.modules")
    assert re.search(r"2, True, .*not implemented for .*BFloat16", without)
    exec(OTHER_WORK, namespace := {})
    other_work = torch.enable_grad()(namespace["other_work"])

    model, images = small_mask_rcnn(), [photograph(), photograph("coffee")]
    # Not with fullgraph=True: while any such call runs, PyTorch itself skips frames in the other threads.
    expected, compiled = model(images), inductor_detops.compile(model)
    assert all(len(found["boxes"]) for found in expected)
    with graphs_at_most(1):
        assert_same_detections(compiled(images), expected)
    with no_eager_kernels():
        compiled(images)
    assert not inductor_detops.is_enabled()
    assert other_work() == without.strip()

    @torch.no_grad()
    def keep_detecting():
        calls = 0
        while not done.is_set():
            assert_same_detections(compiled(images), expected)
            calls += 1
            done.wait(0.2)
        return calls

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_detecting)
        try:
            assert other_work() == without.strip()
        finally:
            done.set()
        assert running.result() > 1


def test_another_thread_is_outside_the_scope_while_the_model_is_being_compiled():
    def export():
        program = torch.export.export(
            type("M", (torch.nn.Module,), {"forward": lambda _, *given: batched_nms(*given, 0.5)})(), INPUTS
        )
        return str(program.graph)

    def backend(graph, _):
        with ThreadPoolExecutor(1) as pool:
            seen.extend([graph.code, pool.submit(export).result()])
        return graph

    seen = []
    inductor_detops.compile(suppress, backend=backend)(*INPUTS)
    assert ["detops.batched_nms" in code for code in seen] == [True, False] and "torchvision.nms" in seen[1]


def _pool(features, rois):
    return roi_align(features, rois, 2).square().sum()


@torch._inductor.config.patch(fx_graph_cache=False)
@pytest.mark.slow
def test_recompilations_and_a_backward_on_another_thread_are_in_the_scope(monkeypatch):
    compiled, rois = inductor_detops.compile(_pool, dynamic=False), torch.tensor([[0.0, 1, 1, 5, 6]])
    monkeypatch.setattr(torch._dynamo, "reset", lambda: None)  # Listing the kernels would make each call a first.
    for side in (8, 9):
        features = torch.rand(1, 2, side, side, requires_grad=True)
        loss, forward = run_and_list_kernels(compiled, features, rois)
        with inductor_detops.enable():  # Coming and going takes nothing from the model.
            pass
        with ThreadPoolExecutor(1) as pool:
            _, backward = pool.submit(run_and_list_kernels, loss.backward).result()
        assert (forward, backward) == (["roi_align"], ["roi_align_backward"])
        torch.testing.assert_close(features.grad, torch.autograd.grad(_pool(features, rois), features)[0])
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(_pool)) == 2


def _convolve(image, weight):
    return torch.conv2d(image, weight)


@pytest.mark.parametrize("order", [1, -1])
def test_no_cache_hands_one_scopes_code_to_another(order):
    inputs, plain = (torch.randn(1, 2, 5, 5), torch.randn(8, 2, 3, 3)), Settings(fast_convolution=False)
    ways = [torch.compile, inductor_detops.compile, inductor_detops.compile(settings=plain)]
    for way, is_ours in list(zip(ways, [False, True, False], strict=True))[::order]:
        with graphs_at_most(1), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch._dynamo, "reset", lambda: None)
            _, (source,) = run_and_get_code(way(_convolve), *inputs)
        assert ("cpp_detops_convolution" in source) == is_ours


def _summing(rows):
    total = rows.cos()
    for row in range(2):
        total = total * rows[row].item()
    return total


@pytest.mark.parametrize("stock_first", [True, False])
def test_a_frame_that_stock_gives_up_is_still_compiled(stock_first):
    def counting(name):
        return lambda graph, _: lambda *args: runs.append(name) or graph(*args)

    runs, rows = [], torch.rand(2)
    stock = torch.compile(_summing, backend=counting("stock"))
    scoped_backend._claimed.clear()
    if stock_first:
        stock(rows)
    ours = inductor_detops.compile(_summing, backend=counting("ours"))
    for _ in range(3):
        torch.testing.assert_close(stock(rows), ours(rows))
        frames = counters["frames"]["total"]
    stock(rows)
    assert runs == ["ours"] * 3 and counters["frames"]["total"] == frames


def test_dynamo_treats_other_functions_as_it_does_without_the_package():
    @torch.compiler.disable(recursive=False)
    def untraced(rows):
        return rows + torch.compiler.is_compiling()

    def looping(rows):
        for _ in range(2):
            rows = rows * rows[0].item()
        return rows

    inductor_detops.compile(suppress)
    assert torch.compile(lambda rows: untraced(rows.abs()), backend="eager")(torch.zeros(1)) == 0
    given_up = torch.compile(looping, backend="eager")
    given_up(torch.ones(1))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert given_up(torch.ones(1)) == 1


def test_the_weights_can_be_swapped_afterwards():
    layer = torch.nn.Linear(2, 2)
    compiled = inductor_detops.compile(lambda rows: layer(rows), backend="eager")
    with torch.no_grad():
        compiled(torch.ones(2))
        torch.utils.swap_tensors(layer.weight, torch.nn.Parameter(torch.zeros(2, 2)))
        assert torch.equal(compiled(torch.ones(2)), layer.bias)


def test_options_are_torch_compiles(monkeypatch):
    def record(graph, inputs, config_patches, **_):
        seen.append(config_patches)
        return graph

    seen = []
    monkeypatch.setattr(sys.modules["torch._inductor.compile_fx"], "compile_fx", record)
    inductor_detops.compile(mode="max-autotune-no-cudagraphs")(suppress)(*INPUTS)
    options = {"cpp_wrapper": True, "guard_filter_fn": lambda guards: [True] * len(guards)}
    inductor_detops.compile(suppress, options=options, backend="detops")(*INPUTS)
    assert seen[0]["max_autotune"] and seen[1] == {"cpp_wrapper": True} and not inductor_detops.is_enabled()
    assert inductor_detops.compile(suppress, disable=True)(*INPUTS).tolist() == [0, 2, 3] and len(seen) == 2
    with pytest.raises(RuntimeError, match="Unexpected optimization option"):
        inductor_detops.compile(suppress, options={"no_such": 1})
    with pytest.raises(TypeError, match="takes an inductor_detops"):
        inductor_detops.compile(suppress, settings={})


def test_a_compiled_module_can_be_copied_and_pickled():
    compiled = inductor_detops.compile(torchvision.ops.RoIAlign(2, 1.0, 2))
    inputs = torch.rand(1, 2, 8, 8), torch.tensor([[0.0, 1, 1, 5, 6]])
    for twin in copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)):
        assert run_and_list_kernels(twin, *inputs)[1] == ["roi_align"]


def test_it_is_explained_as_it_is_compiled():
    compiled = inductor_detops.compile(suppress)
    assert_one_graph(compiled, *INPUTS)
    with pytest.raises(AssertionError, match="expected one graph"):
        assert_one_graph(suppress, *INPUTS)


@torch.no_grad()
def test_exporting_discards_nothing_that_is_compiled():
    compiled = inductor_detops.compile(suppress, backend="eager")
    with graphs_at_most(1):
        compiled(*INPUTS)
        inductor_detops.export(
            type("M", (torch.nn.Module,), {"forward": lambda _, images: images[0] + 1})().eval(), [BOXES[None]]
        )
        compiled(*INPUTS)
