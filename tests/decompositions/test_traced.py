"""The decompositions under PyTorch's tracers, with counts of boxes that are symbolic or depend on data."""

import io

import pytest
import torch
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from inductor_detops.decompositions.paste_masks import paste_masks_backward
from inductor_detops.deploy import decomposition_table
from tests.cases.memory import with_peak_memory
from tests.samples import OPS, OPS_BY_NAME, assert_matches
from tests.samples.draw import Draw
from tests.samples.implementations import DECOMPOSITIONS
from tests.threads import on_threads

# The third sample of an aligning op samples adaptively, which takes another way through its decomposition.
SAMPLES = [(entry, 0) for entry in OPS] + [(entry, 2) for entry in OPS if entry.name.count("::roi_align")]
SAMPLES += [(OPS_BY_NAME["torchvision::_roi_align_backward"], 2)]
every_sample = pytest.mark.parametrize(
    ("entry", "sample"),
    [pytest.param(*each, marks=[pytest.mark.slow] * ("backward" in each[0].name)) for each in SAMPLES],
    ids=str,
)

# The arguments of deform_conv2d that have no row for each image. Elsewhere they are maps, their shapes and a threshold.
SHARED = {"input", "features", "iou_threshold", "spatial_shapes"}, {"weight", "bias"}


class OnChosenRows(torch.nn.Module):
    """Calls ``function`` on some of a sample's boxes, RoIs or images. Only the tensors are inputs of the graph."""

    def __init__(self, function, entry, sample):
        super().__init__()
        self.function = function
        arguments = tree_map_only(torch.Tensor, lambda t: t.contiguous().clone(), list(entry.samples())[sample])
        named = dict(zip((argument.name for argument in entry.op._schema.arguments), arguments, strict=True))
        self.tensors = {name: value for name, value in named.items() if torch.is_tensor(value) or name == "features"}
        self.options = {name: None if name in self.tensors else value for name, value in named.items()}
        self.per_row = [name for name in self.tensors if name not in SHARED["deform_conv" in entry.name]]
        self.count = len(self.tensors[self.per_row[0]])

    def forward(self, chosen, tensors):
        rows = chosen.nonzero()[:, 0]
        given = {name: value[rows] if name in self.per_row else value for name, value in tensors.items()}
        return self.function(*[given.get(name, option) for name, option in self.options.items()])

    def inputs(self, count=None):
        return torch.arange(self.count) < (self.count if count is None else count), self.tensors


def assert_right_for_any_count(traced, entry, sample):
    reference = OnChosenRows(entry.reference, entry, sample)
    for count in (reference.count, 1, 0):
        assert_matches(traced(*reference.inputs(count)), reference(*reference.inputs(count)), f"{count} rows")


def inductor_with_decompositions(graph, inputs):
    return compile_fx(graph, inputs, decompositions={**select_decomp_table(), **decomposition_table()})


@every_sample
def test_make_fx_with_symbolic_sizes_and_an_unbacked_count(entry, sample):
    module = OnChosenRows(DECOMPOSITIONS[entry.name], entry, sample)
    graph = make_fx(module, tracing_mode="symbolic")(*module.inputs())
    assert_right_for_any_count(graph, entry, sample)


@pytest.mark.parametrize(
    "entry", [pytest.param(entry, marks=[pytest.mark.slow] * ("backward" in entry.name)) for entry in OPS], ids=repr
)
def test_export_leaves_only_standard_ops(enabled, entry):
    module = OnChosenRows(entry.op, entry, 0)
    program = torch.export.export(module, module.inputs()).run_decompositions(decomposition_table())
    graphs = [part.graph for part in program.graph_module.modules()]
    namespaces = {getattr(node.target, "namespace", "aten") for graph in graphs for node in graph.nodes}
    assert namespaces <= {"aten", "higher_order"}
    file = io.BytesIO()
    torch.export.save(program, file)
    assert_right_for_any_count(torch.export.load(file).module(), entry, 0)


def test_an_exported_program_takes_any_number_of_boxes(enabled):
    class Suppress(torch.nn.Module):
        def forward(self, boxes, scores):
            return torch.ops.torchvision.nms(boxes, scores, 0.5)

    entry, count = OPS_BY_NAME["torchvision::nms"], {0: torch.export.Dim("count")}
    program = torch.export.export(Suppress(), next(entry.samples())[:2], dynamic_shapes=(count, count))
    decomposed = program.run_decompositions(decomposition_table()).module()
    for boxes, scores, _ in entry.samples():
        boxes = boxes.float()
        assert_matches(decomposed(boxes, scores), entry.reference(boxes, scores, 0.5))


def test_paste_masks_backward_with_an_unbacked_count():
    def backward(chosen, grad, boxes, masks):
        return paste_masks_backward(grad[chosen], boxes[chosen], *masks.shape[2:], 1)

    masks, boxes, height, width, _ = next(OPS_BY_NAME["detops::paste_masks"].samples())
    tensors = Draw(0).normal(len(masks), 1, height, width).float(), boxes, masks
    graph = make_fx(backward, tracing_mode="symbolic")(torch.ones(3, dtype=torch.bool), *tensors)
    for count in range(4):
        assert_matches(graph(torch.arange(3) < count, *tensors), backward(torch.arange(3) < count, *tensors))


@pytest.mark.slow
@every_sample
def test_inductor(enabled, entry, sample):
    module = OnChosenRows(entry.op, entry, sample)
    compiled = torch.compile(module, backend=inductor_with_decompositions, fullgraph=True)
    # With one thread there is no OpenMP region, in which an exception would end the process.
    with on_threads(2):
        assert_right_for_any_count(compiled, entry, sample)
        if "rois" in module.tensors:
            module.tensors["rois"][0, 0] = 5
            with pytest.raises(RuntimeError, match="holds a batch index that names no image"):
                compiled(*module.inputs())


@pytest.mark.slow
def test_inductor_loops_over_a_count_that_is_a_product(enabled):
    def suppress(boxes, scores):
        return torch.ops.torchvision.nms(boxes.flatten(0, 1), scores.flatten(), 0.5)

    draw = Draw(0)
    compiled = torch.compile(suppress, backend=inductor_with_decompositions, fullgraph=True, dynamic=True)
    for shape in [(7, 30), (3, 11)]:
        boxes, scores = draw.boxes(shape[0] * shape[1], 50, 50).float(), draw.uniform(*shape).float()
        expected = OPS_BY_NAME["torchvision::nms"].reference(boxes, scores.flatten(), 0.5)
        assert_matches(compiled(boxes.view(*shape, 4).clone(), scores), expected)


def test_stock_inductor_still_needs_plain_sizes_in_a_loop():
    def halve(values):
        def step(values):
            return (values / 2,)

        return torch.ops.higher_order.while_loop(lambda values: values.sum() > 1, step, (values.flatten() + 1,), ())

    graph = make_fx(halve, tracing_mode="symbolic")(torch.ones(3, 5))
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with pytest.raises(Exception, match="to have been codegen-ed"):
        compile_fx(graph, inputs)


def test_nms_of_20000_boxes_needs_little_memory():
    count, draw = 20_000, Draw(0)
    boxes, scores = draw.boxes(count, 800, 1216).float(), draw.uniform(count).float()
    nms = DECOMPOSITIONS["torchvision::nms"]
    graph = make_fx(lambda *tensors: nms(*tensors, 0.5), tracing_mode="symbolic")(boxes, scores)
    graph(boxes[:100], scores[:100])
    keep, peak = with_peak_memory(lambda: graph(boxes, scores))
    assert_matches(keep, OPS_BY_NAME["torchvision::nms"].reference(boxes, scores, 0.5))
    assert peak < count**2 / 4  # a sixteenth of the matrix of all IoUs
