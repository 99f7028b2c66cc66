"""A function that Dynamo gives up is blamed on a line that it reaches."""

import torch

from inductor_detops.diagnostics import explain_inputs
from inductor_detops.diagnostics.causes import describe, find_causes
from inductor_detops.diagnostics.recording import BreakEvent, Frame


def _event(root, *stack, follow_on=False):
    frames = [Frame("model.py", line, function) for function, line in stack]
    return BreakEvent("kind", "", "", [], None, frames, Frame("model.py", 1, root), follow_on, follow_on)


def test_a_failure_to_resume_belongs_to_the_break_in_its_own_function():
    events = [
        _event("forward", ("forward", 2), ("pool", 10)),
        _event("finish", ("forward", 3), ("finish", 20), ("paste", 30)),
        _event("finish", ("forward", 3), ("finish", 20), follow_on=True),
    ]
    entries = [describe(cause, None, None) for cause in find_causes(events)]
    assert [(entry.function, entry.left_in_eager) for entry in entries] == [("pool", ()), ("paste", ("finish",))]


def _doubled(rows):
    yield rows * 2


def _calls_a_generator(rows):
    for _ in range(2):
        torch._dynamo.graph_break()
    return next(_doubled(rows + 1))


def test_a_generator_is_not_blamed_on_its_callers_line():
    (entry,) = explain_inputs(_calls_a_generator, [(torch.ones(2),)], measure=False).breaks
    assert entry.left_in_eager == ("_calls_a_generator",)
