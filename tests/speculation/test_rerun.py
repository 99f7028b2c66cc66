"""A call that takes the rare side has eager's effects, once, and eager's errors."""

import copy
import random

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

import inductor_detops
from tests.compiling import graphs_at_most
from tests.speculation.scenes import ran_compiled, scene


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.seen = nn.BatchNorm1d(4), []
        self.register_buffer("histogram", torch.zeros(40))

    def forward(self, boxes, scores):
        self.seen.append("before")
        self.histogram.data.index_put_((scores.argmax()[None],), scores.new_ones(1), accumulate=True)
        scores[:2] *= 1.01
        boxes, noise = self.norm(boxes), torch.rand(3)
        kept = boxes[scores > 0.5]
        if kept.numel() == 0:
            return boxes.sum() * 0 + noise.sum()
        self.seen.append("after")
        return kept.square().mean() + noise.sum()


def test_the_rare_side_repeats_no_side_effect_and_training_works():
    eager = Stateful()
    model = copy.deepcopy(eager)
    compiled = inductor_detops.compile(model, fullgraph=True, options={"fallback_random": True})

    def step(function, module, passing):
        torch.manual_seed(passing)
        module.seen.clear()
        boxes, scores = scene(passing)
        loss = function(boxes, scores)
        loss.backward()
        return loss, scores, len(module.seen), module.state_dict(), module.norm.weight.grad, torch.rand(1)

    with graphs_at_most(1):
        for passing in (9, 0, 1):
            with ran_compiled() as ran:
                found = step(compiled, model, passing)
            torch.testing.assert_close(found, step(eager, eager, passing))
            assert ran() == (passing > 0)


def test_only_the_frame_after_a_break_runs_again_with_its_arguments_and_cells():
    total, log = torch.zeros(()), []

    def inner(scores, *rest, scale, **named):
        nonlocal total
        total = total + 1
        if not (scores > 0.5).any():
            return [scale * part for part in (*rest, *named.values())]
        return [scores * scale]

    def outer(scores):
        log.append(1)
        torch._dynamo.graph_break()
        log.append(2)
        return inner(scores, scores + 1, scale=2, other=scores - 1)

    for function in (outer, lambda scores: inner(scores, scores + 1, scale=2, other=scores - 1)):
        compiled = inductor_detops.compile(function)
        for passing in (3, 0):
            before, log[:] = float(total), []
            found = compiled(scene(passing)[1])
            assert (float(total), log) == (before + 1, [1, 2] if function is outer else [])
            torch.testing.assert_close(found, function(scene(passing)[1]))
    scores = scene(0)[1]
    found = inductor_detops.compile(inner, fullgraph=True)(scores, scores, scale=3, other=-scores)
    torch.testing.assert_close(found, [3 * scores, -3 * scores])


def test_nothing_runs_on_a_wrong_guess_and_the_error_is_eagers():
    def lookup(table, places):
        if torch.isnan(places).any():
            raise FloatingPointError("Training has diverged.")
        return table[places.long()] * 2

    compiled, table = inductor_detops.compile(lookup, fullgraph=True), torch.rand(8, 4)
    places = torch.arange(8.0)
    found, (code,) = run_and_get_code(compiled, table, places)
    torch.testing.assert_close(found, table * 2)
    before, after = code.partition("def call")[2].split("guessed wrong")
    assert "cpp_fused" in before and "_index" not in before and "_index" in after
    with pytest.raises(FloatingPointError, match="diverged"):
        compiled(table, places / 0 * 0)


def test_an_assertion_that_relies_on_the_guess_is_no_error(caplog):
    def best(boxes, scores):
        good = scores[scores > 0.45]
        rows = boxes[scores > 0.5]
        if len(rows) == 0:
            return scores.sum()
        torch._check(len(good) > 0)
        return good.sum() + rows.sum()

    compiled = inductor_detops.compile(best, fullgraph=True)
    for passing in (4, 0):
        torch.testing.assert_close(compiled(*scene(passing)), best(*scene(passing)))
    assert "which eager does not" in caplog.text


notes = []


@torch.library.custom_op("speculation_test::note", mutates_args=())
def note(scores: torch.Tensor) -> None:
    notes.append(len(scores))


note.register_fake(lambda scores: None)
note.register_effect(torch._library.effects.EffectType.ORDERED)


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (lambda scores: note(scores) or scores, "would have its effect twice"),
        (lambda scores: scores - random.randint(1, 99), "drawn twice"),
    ],
)
def test_an_effect_that_cannot_be_taken_back_breaks_the_graph(effect, reason, caplog):
    def count(scores):
        scores = effect(scores)
        return scores if (scores > 0.5).sum() == 0 else -scores

    def observe(function):
        random.seed(0)
        notes.clear()
        return function(scene(0)[1]), random.random(), len(notes)

    torch.compiler.reset()
    torch.testing.assert_close(observe(inductor_detops.compile(count)), observe(count))
    assert reason in caplog.text


def test_a_custom_ops_write_and_an_inputs_version_are_taken_back():
    def count(calls, repeated, scores):
        torch.ops.speculation_count.bump(calls)
        if len(scores[scores + calls / 1000 > 0.5]) == 0:
            return repeated + 1
        scores.mul_(2)
        return repeated + 2

    with torch.library._scoped_library("speculation_count", "FRAGMENT") as library:
        library.define("bump(Tensor(a!) calls) -> ()")
        library.impl("bump", lambda calls: calls.numpy().fill(calls.item() + 1), "CPU")
        library.impl("bump", lambda calls: None, "Meta")
        calls, scores, weight = torch.zeros(1), scene(0)[1], torch.ones(40, requires_grad=True)
        loss = (weight * scores).sum()
        assert inductor_detops.compile(count, fullgraph=True)(calls, calls.expand(3), scores).tolist() == [2] * 3
    loss.backward()
    torch.testing.assert_close((calls, weight.grad), (torch.ones(1), scene(0)[1]))
