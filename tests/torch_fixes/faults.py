"""For each fix to PyTorch, a check that fails where its fault is."""

import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torchvision import tv_tensors

import inductor_detops
from inductor_detops.decompositions.tracing import assert_all
from inductor_detops.torch_fixes import FIXES
from tests.compiling import graphs_at_most
from tests.deploy.alone import build_package, sources_of
from tests.deploy.container import Container, in_threads
from tests.deploy.emulated import missing_in, on_x86
from tests.diagnostics import corpus
from tests.distributed import one_rank
from tests.examples.test_scripted_functions import best_two, traced_ops
from tests.paths import Call
from tests.threads import on_threads

FIXES = {fix.apply.__module__.rpartition(".")[2]: fix for fix in FIXES}
FAULTS = {}


def fault(message, *marks):
    """Marks the check of the fix of the same name. On stock PyTorch it raises with this message."""

    def register(check):
        FAULTS[check.__name__] = pytest.param(check, message, id=check.__name__, marks=marks)
        return check

    return register


def same(function, *calls, **options):
    compiled = torch.compile(function, **{"fullgraph": True, **options})
    for arguments in calls:
        torch.testing.assert_close(compiled(*arguments), function(*arguments))


def same_gradients(function, variables, *calls):
    compiled = torch.compile(function, fullgraph=True)
    for arguments in calls:
        torch.testing.assert_close(*(torch.autograd.grad(f(*arguments), variables) for f in (compiled, function)))


@fault("data-dependent")
@torch.no_grad()
def batch_norm():
    norm, images = nn.BatchNorm2d(3).eval(), torch.randn(4, 3, 2, 2)
    norm.running_mean.normal_()
    same(lambda chosen: norm(images[chosen]), *([torch.arange(4) < count] for count in (2, 1, 0)))


@fault("data-dependent")
def size_as_condition():
    boxes, scores, labels = corpus.inputs()
    calls = (boxes, scores, labels), (boxes, scores * 0, labels)
    same(corpus.numel_as_condition, *calls, backend="eager", fullgraph=False)


@fault(r"0 <= .*u0|u0.* >= 0", pytest.mark.slow)
def empty_scatter():
    def widths(chosen):
        rows = corners[chosen]
        return (rows[:, None] * rows)[..., 0].sum()

    corners = torch.randn(4, 2, requires_grad=True)
    same_gradients(widths, [corners], *([torch.arange(4) < count] for count in (2, 0)))


@fault("among threads")
def repeated_indices():
    def last_of_each(owners, chosen):
        kept = owners[chosen]
        return torch.full((4,), -1).index_put((kept,), torch.arange(kept.shape[0]))

    arguments = torch.arange(2000) % 3, torch.arange(2000) != 1999
    with on_threads(2), torch._inductor.config.patch({"cpp.dynamic_threads": True}):
        result, (source,) = run_and_get_code(torch.compile(last_of_each, fullgraph=True), *arguments)
    assert re.findall(r"#pragma omp (for|single)", source)[-1] == "single", "the last loop is shared among threads"
    assert result.tolist() == [1998, 1996, 1997, -1]


@fault("Multiple dispatch failed")
def subclass_inputs():
    same(lambda image: image - 1, [tv_tensors.Image(torch.rand(3, 4, 5))], backend="aot_eager")


@fault("getset_descriptor|Observed exception|GetAttrVariable")
def subclass_properties():
    def described(image):
        return image.new_ones(image.shape[image.ndim - 1], dtype=image.dtype, device=image.device)

    same(described, [tv_tensors.Image(torch.zeros(3, 4, 5, dtype=torch.uint8))], backend="eager")


@fault("Pending unbacked symbols|Could not extract specialized integer")
def scalar_index():
    def indexed(boxes, scores, labels):
        best, from_the_end = scores.argmax(), labels[0] - 3
        moved = boxes.clone()
        moved[best].add_(1)  # indexing gives a view, as in eager
        pairs, side = boxes.view(16, 2, 2), labels[1] % 2
        mixed = pairs[None, best, ..., side], pairs[labels, side], pairs[..., side, None, :], pairs[best, 1, side]
        return moved, boxes[best] * scores[best], boxes[best, :2] + boxes[from_the_end, 2], *mixed

    boxes, scores, labels = corpus.inputs()
    backend = "inductor" if inductor_detops.is_enabled() else "eager"  # An older Inductor has select_offsets' fault.
    same(indexed, (boxes, scores, labels), (boxes, 1 - scores, labels), backend=backend)


def crop(image, box):
    return image[box[1] - 1 : box[3] + 1, box[0] - 1 : box[2] + 1] * 2


@fault("Pending unbacked symbols")
def retry():
    same(crop, (torch.rand(9, 9), torch.tensor([2, 3, 6, 7])), backend="aot_eager", fullgraph=False)


@fault("3 graphs")
def linspace_steps():
    def grids(row):
        return torch.linspace(0.5, len(row) - 0.5, len(row)), torch.linspace(1, -2, steps=len(row), dtype=torch.float64)

    with graphs_at_most(1):
        same(grids, *([torch.ones(size)] for size in (2, 5, 8)), dynamic=True)


@fault("3 graphs")
def tensor_of_sizes():
    with graphs_at_most(1):
        calls = ([torch.ones(size, size + 1)] for size in (3, 5, 7))
        same(lambda maps: torch.as_tensor([tuple(maps.shape)]), *calls, backend="eager", dynamic=True)


@fault("stride")
@torch.no_grad()
def convolution_layout():
    stem, head, images = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1), torch.randn(6, 16, 14, 14)
    same(lambda chosen: head(head(stem(images)[chosen]).relu()), [torch.arange(6) < 3])


def _cropped_to(cells, image):
    height, width = cells.tolist()
    for count in (height, width):
        torch._check(count >= 1), torch._check(count <= 3)
    return image[:, :, : 4 * height, : 4 * width].clone()


@fault("LoweringException")
@torch._inductor.config.patch(layout_optimization=False)
def convolution_lowering():
    layers = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 8, 3, 2, 1), nn.Tanh())
    image, calls = torch.randn(2, 8, 12, 12), ([cells] for cells in torch.tensor([[2, 3], [3, 1]]))
    same_gradients(lambda cells: layers(_cropped_to(cells, image)).square().mean(), list(layers.parameters()), *calls)


@fault("data-dependent")
def pooled_sizes():
    def pooled(cells):
        return nn.functional.max_pool2d(_cropped_to(cells, image), 1, 3)

    image = torch.randn(2, 8, 12, 12)
    same(pooled, [torch.tensor([2, 3])], [torch.tensor([3, 1])], backend="aot_eager")


@fault("data-dependent")
def batched_products():
    def attend(cells):
        tokens = _cropped_to(cells, image)[:, :, ::4, ::4].flatten(2)
        return tokens.sin() @ (tokens.mT @ tokens).softmax(2).mT

    image = torch.randn(2, 8, 12, 12)
    same(attend, [torch.tensor([2, 3])], [torch.tensor([1, 1])])


@fault("not close|do not match|Eq|== 1")
def reshaped_sizes():
    def rows(cells):
        maps = _cropped_to(cells, image)[0, :, ::4, ::4].sin()
        return maps.permute(1, 2, 0).reshape(-1, 2) + 1

    image = torch.randn(1, 8, 12, 12)
    same(rows, [torch.tensor([2, 3])], [torch.tensor([3, 1])])


@fault("BooleanAtom")
def compared_conditions():
    def checked(values):
        shapes = values.new_empty(2, 2)
        shapes[0, 0], shapes[0, 1], shapes[1] = 2, 3, values[0]
        torch._check(((shapes[:, 0] * shapes[:, 1]).sum() == 7).item())
        return values * shapes.sum()

    same(checked, [torch.ones(3, dtype=torch.int64)])


@fault("data-dependent|Cannot convert symbols")
def sliced_layout():
    def mixed(cells):
        maps = _cropped_to(cells, image).contiguous(memory_format=torch.channels_last).exp()
        first, second = maps.chunk(2, 1)
        return first * 2, second.kthvalue(2, 1).values

    image = torch.randn(1, 8, 12, 12).contiguous(memory_format=torch.channels_last)
    same(mixed, [torch.tensor([2, 3])], [torch.tensor([3, 1])])


@fault("stride")
def saved_strides():
    layer, image = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False), torch.randn(2, 32, 12, 12)
    gain, calls = torch.ones((), requires_grad=True), ([cells] for cells in torch.tensor([[2, 3], [3, 1]]))
    same_gradients(lambda cells: (layer(_cropped_to(cells, image)) * gain).sin().mean(), gain, *calls)


@fault("stride|2 graphs")
def symbolic_strides():
    layer = nn.ConvTranspose2d(8, 8, 4, 2)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with graphs_at_most(1):
        for image in torch.randn(2, 8, 5, 7), torch.randn(2, 8, 3, 4):
            torch.testing.assert_close(*(torch.autograd.grad(f(image).sum(), layer.weight) for f in (compiled, layer)))


@fault("the rest ran in eager")
def fullgraph_threads(compile_it=torch.compile):
    def in_two_parts(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    def run_graph(*_):
        if event := leave.get(threading.current_thread()):
            inside.release()
            event.wait()
        return [x]

    graphs, x, inside, leave = [], torch.ones(1), threading.Semaphore(0), {}
    compiled = compile_it(lambda x: x + 1, fullgraph=True, backend=lambda *_: run_graph)
    compiled(x)
    for thread in [threading.Thread(target=compiled, args=[x]) for _ in range(2)]:
        leave[thread] = threading.Event()
        thread.start()
        assert inside.acquire(timeout=60)
    for thread, event in leave.items():
        event.set()
        thread.join()
    torch.compile(in_two_parts, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    if reset := getattr(torch._dynamo.eval_frame, "set_eval_frame_override", None):
        reset(torch._dynamo.eval_frame._EvalFrameOverride.NONE)
    assert len(graphs) == 2, "the rest ran in eager"


@fault("using FX to symbolically trace")
def tracing_threads():
    def traced(y):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(compiled, x).result() == 2
        return y

    compiled, x = torch.compile(lambda x: x + 1, backend="eager"), torch.ones(1)
    compiled(x)
    torch.fx.symbolic_trace(traced)
    with pytest.raises(RuntimeError, match="symbolically trace"):
        torch.fx.symbolic_trace(lambda y: compiled(y))


@fault("to have been codegen-ed")
def backward_symbols():
    def rows_of_two_images(first, second):
        return (torch.cat([first[first[:, 0] > 0], second[second[:, 0] > 0]]) @ weight).square().sum()

    weight = torch.randn(4, 4, requires_grad=True)
    same_gradients(rows_of_two_images, weight, (torch.randn(4, 4), torch.randn(4, 4)))


@fault(r"u\d+ not in|u\d+ -> u\d+")  # The latter where aliased_sizes hides this one.
def merged_sizes():
    def select_twice(values, labels):
        return values[labels >= 0].square().sum() + values[torch.where(labels >= 0)[0]].exp().sum()

    values = torch.linspace(0, 1, 5, requires_grad=True)
    same_gradients(select_twice, values, (values, torch.tensor([0, -1, 2, 1, -1])))


@fault(r"u\d+ -> u\d+")
def aliased_sizes():
    try:
        merged_sizes()
    except RuntimeError as error:
        if inductor_detops.is_enabled() or " not in " not in str(error):  # That is the other fix's fault.
            raise


@fault("NameError|is not defined")
def select_offsets():
    same(lambda x, i, j: x.select(0, i.item()).select(1, j.item()) + 1, (torch.rand(3, 4, 5), *torch.tensor([1, 2])))


@fault("NameError|is not defined")
def read_inputs():
    def numbered(values, most):
        return torch.arange(most.item()).narrow(0, 0, (values > 0).nonzero().shape[0]) + 1

    values = torch.tensor([1.0, -1, 1, 1])
    compiled = torch.compile(numbered, fullgraph=True)
    assert compiled(values, torch.tensor(3)).tolist() == [1, 2, 3]
    with pytest.raises(RuntimeError, match="<="):
        compiled(values, torch.tensor(2))


def with_a_size_from_the_host():
    """The CUDA wrapper, with CUDA graphs on, and the module that reads it."""
    wrappers = pytest.importorskip("tests.gpu_kernels.wrappers")

    def grown(values):
        size = torch.full((), values.shape[0], device="cpu").double().sqrt().long().item()
        torch._check(size >= 1)
        return values.new_ones(size) * values.sum()

    return wrappers.cuda_wrapper(grown, torch.ones(9), dynamic=True, cuda_graphs=True), wrappers


@fault("waits for the GPU")
def host_scalars():
    source, wrappers = with_a_size_from_the_host()
    assert not wrappers.waits_in(source), "the host waits for the GPU"


@fault("gets None")
def partition_inputs():
    source, wrappers = with_a_size_from_the_host()
    arguments = [name for _, names in wrappers.captured(source) for name in names]
    assert any(name.startswith("u") for name in arguments)
    assert not any(f" {name} = None" in source for name in arguments), "a partition gets None"


@fault(r"u\d+")
def slice_sizes():
    same(lambda values: values[values > 0.2][:3] + 1, (torch.rand(9),), mode="reduce-overhead")


@torch.library.custom_op("detops_test::double_into", mutates_args=("out",))
def _double_into(values: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(2 * values)


@fault("not close")
def mutation_order():
    def product(grid, row):
        shifted, doubled = (grid + row).exp(), torch.ones_like(grid)  # Costly, so it is stored at once.
        _double_into(grid, doubled)
        return shifted, shifted * doubled

    same(product, (torch.rand(8, 32), torch.rand(32)), options={"reorder_for_locality": False})  # As in training.


@torch.compiler.assume_constant_result
def _width_of(layer):
    return layer.in_features


@fault("constant")
def constant_arguments():
    same(lambda layer, x: x * _width_of(layer), (nn.Linear(3, 3), torch.ones(2)), backend="eager")


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.grouped = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3, groups=2)

    def forward(self, image):
        batch = image.new_zeros(1, 8, 16, 16)
        batch[0, :, :9, :11].copy_(image)
        return self.grouped(batch).relu() + self.dense(batch).relu()


@fault("cannot recompute metadata")
@torch.no_grad()
def frozen_metadata():
    with torch._inductor.config.patch(freezing=True):
        same(Padded().eval(), [torch.randn(8, 9, 11)])


@fault("is not compiled")
def scripted_functions():
    if hasattr(torch.jit, "script"):
        assert "torchvision.nms" in traced_ops(best_two), "nms is not compiled"


@fault("the message is lost")
def assertion_messages():
    def checked(count):
        assert_all(count >= 1, 'The "count" is too low.')
        return count + 1

    with pytest.raises(RuntimeError) as refusal:
        torch.compile(checked, fullgraph=True)(torch.tensor(0))
    assert 'The "count" is too low.' in str(refusal.value), "the message is lost"


@fault("not close", pytest.mark.slow)
def package_inputs():
    def add_in_place(image, other, count):
        assert_all(count >= 1, 'The "count" is too low.')
        return other.add_(1) * count + image

    image, one = torch.rand(3, 4, 5), torch.tensor(1)
    decoded = image.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    program = torch.export.export(Call(add_in_place), (image, image.clone(), one))
    with tempfile.TemporaryDirectory() as folder:
        run = torch._inductor.aoti_load_package(build_package(program, f"{folder}/add.pt2"))
    torch.testing.assert_close(run(decoded, image.clone(), one), 2 * image + 1)
    with pytest.raises(RuntimeError, match='The "count" is too low'):
        run(image, image.clone(), one - 1)
    with pytest.raises(RuntimeError, match="Input 1 of the package is changed in place"):
        run(image, decoded, one)


@fault("it loads", on_x86, pytest.mark.slow)
def package_cpu():
    def with_fma4(*args, flags=torch._inductor.cpp_builder._get_optimization_cflags, **kwargs):
        compiling, linking = flags(*args, **kwargs)
        return [*compiling, "mfma4"], linking  # No recent CPU has it, and nothing that is run here multiplies.

    program = torch.export.export(Call(torch.neg), (torch.ones(3),))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._inductor.cpp_builder, "_get_optimization_cflags", with_fma4)
        with torch._inductor.config.patch({"aot_inductor.precompile_headers": False}):
            package = build_package(program, f"{folder}/neg.pt2")
        patch.undo()
        try:
            torch._inductor.aoti_load_package(package)
        except RuntimeError as error:
            assert "FMA4" in missing_in(str(error))
        else:
            raise AssertionError("it loads")


@fault("a thread hangs", pytest.mark.slow)
def package_runners():
    def fails_late(values):
        total = (values @ values).sum()
        assert_all(total < 0, "The total is too high.")
        return total

    def call(_):
        with pytest.raises(RuntimeError, match="Run failed"):
            container([values])

    values = torch.ones(2000, 2000)
    with tempfile.TemporaryDirectory() as folder:
        container = Container(build_package(torch.export.export(Call(fails_late), (values,)), f"{folder}/m.pt2"), 1)
    call(0)
    in_threads(4, call, seconds=30)


@fault("two accumulators", pytest.mark.slow)
def package_threads():
    with tempfile.TemporaryDirectory() as folder, on_threads(2):
        source, _ = sources_of(torch.export.export(Call(torch.sum), (torch.ones(10**6),)), f"{folder}/sum.pt2")
    assert "_arr[tid]" in source and "_arr[2]" not in source, "it has two accumulators"
    assert "num_threads(2)" not in source


class Scaling(nn.Module):
    """Each of its six layers fills a bucket. A number is read behind the fourth, and used behind the last."""

    def __init__(self):
        super().__init__()
        self.body, self.head = (nn.Sequential(*(nn.Linear(32, 32) for _ in range(count))) for count in (4, 2))

    def forward(self, rows):
        middle = self.body(rows)
        scale = rows.abs().mean().item()
        return self.head(middle).sum() * scale


def pieces_under_ddp(model, compile=torch.compile):
    """Checks the gradients, and returns how many pieces the graph was compiled in."""
    pieces, rows = [], torch.randn(16, 32)

    def backend(graph, inputs):
        pieces.append(graph)
        return torch._inductor.compile_fx.compile_fx(graph, inputs)

    with one_rank():
        compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001), backend=backend)(rows).sum().backward()
    expected = torch.autograd.grad(model(rows).sum(), list(model.parameters()))
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)
    return len(pieces)


@fault("was invalid, but is output")
def ddp_buckets():
    assert pieces_under_ddp(Scaling()) == 5  # The body keeps its overlap.


@fault("the cache was bypassed")
def uncached_tensors():
    counts = torch._dynamo.utils.counters["aot_autograd"]
    before = counts["autograd_cache_bypass"]
    for size in (3, 4):  # The second may get the first's code.
        torch.compiler.reset()
        same(lambda x: x + torch.tensor([x.shape[0]]), (torch.ones(size),), dynamic=True)
    assert counts["autograd_cache_bypass"] == before, "the cache was bypassed"


@fault("the withdrawn kernel ran")
def stale_kernels():
    with torch.library._scoped_library("detops_stale", "FRAGMENT") as first:
        first.define("op(Tensor x) -> Tensor")
        first.impl("op", lambda x: x.new_empty(1), "Meta")
        with torch.library._scoped_library("detops_stale", "FRAGMENT") as second:
            second.impl("op", lambda x: x.new_empty(2), "Meta", allow_override=True)
        with FakeTensorMode():
            assert len(torch.ops.detops_stale.op(torch.empty(3))) == 1, "the withdrawn kernel ran"
