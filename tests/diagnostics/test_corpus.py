import contextlib
import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch

import inductor_detops
from inductor_detops.diagnostics import explain_inputs
from inductor_detops.testing import assert_one_graph
from tests.diagnostics import corpus

BROKEN = [
    name
    for name, value in vars(corpus).items()
    if inspect.isfunction(value) and value.__module__ == corpus.__name__ and name[0] != "_"
    if name not in ("clean", "inputs")
]


def _marked(function, state):
    """The idiom, or None, at each line that the corpus says breaks."""
    lines, first = inspect.getsourcelines(function)
    marks = {
        number: found[1]
        for number, line in enumerate(lines, start=first)
        if (found := re.search(rf"# breaks: (?:{state}|both)(?:, (.*))?", line))
    }
    for name in function.__code__.co_names:
        if name in ("_middle", "_innermost"):
            marks |= _marked(getattr(corpus, name), state)
    return marks


def _trace(function):
    return explain_inputs(function, [corpus.inputs()], measure=False)


def _rewritten(function, rewrite, folder):
    lines = Path(corpus.__file__).read_text(encoding="utf-8").split("\n")
    lines[rewrite.first_line - 1 : rewrite.last_line] = [rewrite.text]
    (folder / "fixed.py").write_text("\n".join(lines), encoding="utf-8")
    return runpy.run_path(str(folder / "fixed.py"), run_name=corpus.__name__ + "_fixed")[function.__name__]


@pytest.mark.parametrize("name", BROKEN)
def test_each_break_is_at_its_own_line_once(name):
    function = getattr(corpus, name)
    report = _trace(function)
    stock, enabled = _marked(function, "stock"), _marked(function, "enabled")
    assert report.error is None
    assert sorted((entry.file, entry.line) for entry in report.breaks) == [(corpus.__file__, n) for n in sorted(stock)]
    assert {entry.line: entry.idiom for entry in report.breaks} == stock
    assert all(entry.reason and entry.fix for entry in report.breaks)
    # The forecast: what stays under enable(), and what shows only then.
    stays = {entry.line: entry.idiom for entry in report.breaks if entry.removed_by_enable is False}
    assert stays | {entry.line: entry.idiom for entry in report.if_enabled.uncovered} == enabled


REWRITES = [
    (name, state)
    for name in BROKEN
    if name not in ("two_separate_causes", "number_that_python_needs")
    for state in ["enabled" if any(_marked(getattr(corpus, name), "enabled").values()) else "stock"]
    if any(_marked(getattr(corpus, name), state).values())
]


@pytest.mark.parametrize(("name", "state"), REWRITES)
def test_the_rewrite_gives_one_graph_and_the_same_result(name, state, tmp_path):
    function = getattr(corpus, name)
    boxes, scores, labels = corpus.inputs()
    with inductor_detops.enable() if state == "enabled" else contextlib.nullcontext():
        (entry,) = _trace(function).breaks
        assert entry.rewrite.text.split("\n")[0].strip() in entry.fix
        fixed = _rewritten(function, entry.rewrite, tmp_path)
        assert_one_graph(fixed, boxes, scores, labels)
        compiled = torch.compile(fixed, backend="eager", fullgraph=True)
        # An empty check exists for the case in which no score is high enough.
        for given in (scores, 1 - scores, *([scores * 0] if entry.idiom == "empty check" else [])):
            torch.testing.assert_close(compiled(boxes, given, labels), function(boxes, given, labels))


def test_every_idiom_has_a_tested_rewrite():
    idioms = {idiom for name, state in REWRITES for idiom in _marked(getattr(corpus, name), state).values()}
    assert idioms == {
        *("empty check", "item", "tolist", "branch on a value", "loop over detections", "loop over classes"),
        *("NumPy round trip", "hand-written NMS", "printing", "filter check", "count limit", "clock"),
    }


def test_a_clean_function_has_one_graph_and_no_breaks():
    report = _trace(corpus.clean)
    assert (report.graphs, report.breaks, report.if_enabled) == (1, [], None)


def test_one_cause_counts_the_functions_that_it_splits():
    (entry,) = _trace(corpus.three_calls_deep).breaks
    assert (entry.function, entry.frames_split) == ("_innermost", 3)
    assert [place.function for place in entry.stack] == ["three_calls_deep", "_middle", "_innermost"]


def test_an_unknown_break_passes_on_dynamos_hint_and_link():
    (entry,) = _trace(corpus.inside_a_fixed_loop).breaks
    assert "graph_break()" in entry.reason
    assert entry.fix.startswith("Remove the `torch._dynamo.graph_break()` call")
    assert re.fullmatch(r"https://.*/gb\d+\.html", entry.link)
    assert entry.left_in_eager == ("inside_a_fixed_loop",)


def test_no_rewrite_is_offered_where_python_needs_the_number():
    (entry,) = _trace(corpus.number_that_python_needs).breaks
    assert entry.rewrite is None
