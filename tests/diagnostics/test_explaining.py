import copy
import logging
import random
import sys
import time

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch._dynamo.utils import counters

import inductor_detops
from inductor_detops import explain
from inductor_detops.diagnostics import explain_inputs, watching
from inductor_detops.testing import assert_one_graph
from inductor_detops.zoo.detectors import build_detector
from inductor_detops.zoo.seeded import seed_weights
from tests.diagnostics import corpus
from tests.zoo.tiny import photograph, tiny_mask_rcnn


def trace(fn, *inputs, **options):
    return explain_inputs(fn, inputs, measure=False, **options)


def graphs_by_dynamos_counter(fn, *args):
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    torch.compile(fn, backend="eager")(*args)
    return counters["stats"]["unique_graphs"] - before


class Restless(nn.Module):
    """Changes every kind of state when it runs."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.register_buffer("total", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        x += random.random() + np.random.rand()
        self.calls += 1
        self.total = self.total + 1
        self.layers[0].weight.data.mul_(0.5)
        return self.layers(x)


def _everything(model, x):
    generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    loggers = [logging.getLogger(name) for name in ("torch._dynamo", "inductor_detops.lowerings")]
    settings = (
        torch._dynamo.config.get_config_copy(),
        [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        (inductor_detops.is_enabled(), torch.is_grad_enabled(), sys.getprofile(), model.training, model.calls),
        [parameter.grad is None for parameter in model.parameters()],
    )
    return copy.deepcopy((model.state_dict(), x, torch.get_rng_state())), (generators, settings)


@pytest.mark.parametrize("reach", ["module", "method", "closure", "attribute of an object"])
def test_nothing_is_changed(reach, without_inductor):
    model, x = Restless(), torch.ones(3, 4)
    holder = type("Holder", (), {"model": model})()
    fn = {
        "module": model,
        "method": model.forward,
        "closure": lambda x: model.forward(x),
        "attribute of an object": lambda x: holder.model(x),
    }[reach]
    tensors, others = _everything(model, x)
    report = explain_inputs(fn, [(x,)], backward=True, export=True)
    assert report.error is None and report.graphs
    torch.testing.assert_close(_everything(model, x)[0], tensors, atol=0, rtol=0)
    assert _everything(model, x)[1] == others


def test_a_training_step_leaves_weights_and_optimizer_alone():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    weights = copy.deepcopy(model.state_dict())

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    assert trace(step, (torch.ones(2, 4),)).error is None
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert model.weight.grad is None and not optimizer.state


def test_keywords_go_to_the_function_whatever_their_names(without_inductor):
    report = explain(lambda x, fn, export: x * fn + export, torch.ones(2), fn=2, export=1)
    assert (report.graphs, report.breaks, report.error, report.export) == (1, [], None, None)


def test_a_compiled_function_is_explained_as_its_original():
    compiled = torch.compile(corpus.prints, backend="eager")
    compiled(*corpus.inputs())
    assert trace(compiled, corpus.inputs()).breaks == trace(corpus.prints, corpus.inputs()).breaks != []


def test_inputs_that_are_not_tuples_are_refused():
    with pytest.raises(TypeError, match="a tuple of arguments for each call"):
        explain_inputs(torch.sin, [torch.ones(2)])
    with pytest.raises(TypeError, match="it is a str"):
        explain("maskrcnn_resnet50_fpn")


def raises(x):
    raise ValueError(f"{len(x)} is too few")


def test_a_model_that_raises_is_reported_with_its_own_error():
    report = explain(raises, torch.ones(2))
    error = report.error
    assert (error.stage, error.type, error.message) == ("eager", "ValueError", "2 is too few")
    assert (error.place.file, error.place.line) == (__file__, raises.__code__.co_firstlineno + 1)
    assert "ValueError: 2 is too few" in str(report) and "ValueError: 2 is too few" in report.to_html()


def test_a_failure_of_the_compiler_is_told_apart(monkeypatch):
    monkeypatch.setattr(watching, "compile_with_inductor", lambda graph, inputs: 1 / 0)
    report = explain(corpus.clean, *corpus.inputs())
    assert report.error.stage == "compile" and "ZeroDivisionError" in report.error.message


def test_assert_one_graph():
    assert_one_graph(corpus.clean, *corpus.inputs())
    with pytest.raises(AssertionError, match=r"(?s)2 graphs, 1 break.*corpus.py:\d+ in prints"):
        assert_one_graph(corpus.prints, *corpus.inputs())
    with pytest.raises(AssertionError, match="0 graphs"):
        assert_one_graph(lambda: 3)
    with pytest.raises(ValueError, match="2 is too few"):
        assert_one_graph(raises, torch.ones(2))


@torch.library.custom_op("detops_tests::wait", mutates_args=())
def wait(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.04)
    return x.clone()


wait.register_fake(torch.empty_like)


@torch.compiler.disable
def _slow_in_eager(x):
    time.sleep(0.1)
    return x


def cheap_then_costly(x):
    x = wait(x)
    print("cheap")
    x = _slow_in_eager(x)  # no graph lies between the two breaks
    return x * 2


def test_time_is_charged_to_the_graph_or_break_that_takes_it(without_inductor):
    report = explain(cheap_then_costly, torch.ones(2))
    costly, cheap = report.breaks
    assert (costly.source.split("  #")[0], cheap.source) == ("x = _slow_in_eager(x)", 'print("cheap")')
    assert costly.eager_seconds > 0.08 > 2 * cheap.eager_seconds > 0
    timing = report.timing
    assert timing.graphs[0].seconds >= 0.04 > timing.graphs[1].seconds
    assert [span.graph for span in timing.timeline if span.graph] == [1, 2]
    assert sum(span.seconds for span in timing.timeline) == pytest.approx(timing.compiled_seconds)
    assert timing.eager_seconds >= 0.14


def scale(x, factor, parts):
    return x * factor * len(parts)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ((torch.ones(5), 2, [0]), "dimension 0 of x was 3, now 5"),
        ((torch.ones(3, 2), 2, [0]), "x had 1 dimensions, now 2"),
        ((torch.ones(3).double(), 2, [0]), "the dtype of x was Float, now Double"),
        ((torch.ones(3, requires_grad=True), 2, [0]), "whether x requires a gradient has changed"),
        ((torch.ones(3), 7, [0]), "factor was 2, now 7"),
        ((torch.ones(3), 2, [0, 0]), "the length of parts is no longer 1"),
    ],
)
def test_a_recompilation_names_its_guard_in_words(second, words):
    first = torch.ones(3), 2, [0]
    report = trace(scale, first, first, second)
    (entry,) = report.recompilations
    assert (entry.input, entry.function, entry.reason, report.graphs) == (3, "scale", words, 2)


def test_data_dependent_sizes_are_placed(enabled):
    def select(boxes, scores, labels):
        keep = torchvision.ops.nms(boxes, scores, 0.5)
        doubled = boxes * 2
        return doubled[keep], doubled[labels > 0]

    first = select.__code__.co_firstlineno
    assert [(note.line - first, note.reason) for note in trace(select, corpus.inputs()).data_dependent_sizes] == [
        (1, "the size of the result of torchvision::nms"),
        (3, "the size of the result of indexing"),
    ]


def test_geometry_in_low_precision_is_found_behind_a_cast(enabled):
    def decode(boxes, scores, deltas, dtype):
        moved = boxes.to(dtype) + deltas.to(dtype)
        return torchvision.ops.nms(moved.float(), scores, 0.5)

    boxes, scores, _ = corpus.inputs()
    deltas = torch.ones(16, 4, dtype=torch.bfloat16)
    (note,) = trace(decode, (boxes, scores, deltas, torch.bfloat16)).low_precision
    assert note.source.startswith("moved =") and "computed in bfloat16" in note.reason
    assert trace(decode, (boxes, scores, deltas, torch.float32)).low_precision == []


def test_export_is_tried_on_request(enabled):
    assert trace(corpus.inside_torchvision, corpus.inputs(), export=True).export.blocker is None
    blocker = trace(corpus.numel_as_condition, corpus.inputs(), export=True).export.blocker
    assert blocker.place.source.startswith("if kept.numel():")
    assert "is_compiling() or kept.numel()" in blocker.fix


def pool_survivors(features, boxes, scores):
    keep = torchvision.ops.nms(boxes, scores, 0.5)
    return torchvision.ops.roi_align(features, [boxes[keep]], 2)


def _pool_inputs(dtype=torch.float32):
    boxes, scores, _ = corpus.inputs()
    return torch.ones(1, 2, 16, 16, dtype=dtype), boxes.to(dtype), scores


def test_stock_ops_are_reported_as_torchvisions(without_inductor):
    report = explain(pool_survivors, *_pool_inputs())
    assert [(op.op, op.path, op.in_graph) for op in report.ops] == [
        ("torchvision::nms", "torchvision", False),
        ("torchvision::roi_align", "torchvision", True),
    ]


def test_our_kernels_and_casts_are_reported_even_with_a_warm_cache(enabled):
    for _ in range(2):
        report = explain(pool_survivors, *_pool_inputs(torch.bfloat16))
        nms, roi_align = report.ops
        assert (nms.op, nms.path, nms.casts) == ("torchvision::nms", "C++", ("dets: bfloat16 -> float32 inserted",))
        assert (roi_align.op, roi_align.path) == ("torchvision::roi_align", "C++")


@pytest.mark.slow
@torch.no_grad()
def test_a_small_stock_detector_under_autocast():
    model, images = seed_weights(tiny_mask_rcnn(), photograph()), [photograph()]
    model.roi_heads.detections_per_img = 2
    with torch.autocast("cpu"):
        report = trace(model, (images,))
    assert report.error is None
    assert all(entry.removed_by_enable and "torchvision/models" in entry.file for entry in report.breaks)
    assert report.if_enabled.graphs == 1 < report.graphs
    assert "decode_single" in [note.function for note in report.low_precision]


@pytest.fixture
def mask_rcnn():
    image = photograph(160, 192)
    model = build_detector("maskrcnn_resnet50_fpn", min_size=160, max_size=192, box_detections_per_img=20)
    with torch.no_grad():
        yield seed_weights(model, image), [image]


@pytest.mark.slow
def test_stock_mask_rcnn_fits_two_screens(mask_rcnn, without_inductor):
    report = explain(*mask_rcnn)
    assert report.error is None
    assert report.graphs == graphs_by_dynamos_counter(*mask_rcnn) > 20
    lines = str(report).split("\n")
    assert len(lines) <= 2 * 30 and max(map(len, lines)) <= 160
    assert all(entry.removed_by_enable for entry in report.breaks)


@pytest.mark.slow
def test_enabled_mask_rcnn_is_one_graph_on_our_kernels(mask_rcnn, enabled):
    report = explain(*mask_rcnn)
    assert (report.graphs, report.breaks, report.error) == (1, [], None)
    assert {op.path for op in report.ops} == {"C++"}
    assert {"detops::batched_nms", "detops::multiscale_roi_align", "detops::paste_masks"} <= {o.op for o in report.ops}


def test_the_graph_count_is_dynamos_own():
    for fn in (corpus.three_calls_deep, corpus.two_separate_causes):
        assert trace(fn, corpus.inputs()).graphs == graphs_by_dynamos_counter(fn, *corpus.inputs()) > 1
