"""Guesses that keep failing, and lines where none can be made."""

import pytest
import torch

import inductor_detops
from tests.compiling import graphs_at_most
from tests.speculation.scenes import ran_compiled, scene


@pytest.fixture(autouse=True)
def forgotten():
    torch.compiler.reset()


def shifted(scores):
    kept = scores[scores > 0.5]
    if len(kept) == 0:
        return scores + 1
    return kept - kept.min()


def hits(compiled, counts, function=shifted):
    found = ""
    for passing in counts:
        with ran_compiled() as ran:
            torch.testing.assert_close(compiled(scene(passing)[1]), function(scene(passing)[1]))
        found += "x" if ran() else "."
    return found


def test_the_other_side_is_compiled_when_it_is_the_usual_one_and_going_back_is_free(caplog):
    compiled = inductor_detops.compile(shifted, fullgraph=True)
    with graphs_at_most(2):
        assert hits(compiled, [0] * 6 + [5] * 6 + [0] * 6) == "....xx" * 3
    assert "keeps taking its other side" in caplog.text


def test_a_branch_with_no_usual_side_becomes_a_graph_break(caplog):
    compiled = inductor_detops.compile(shifted)
    assert hits(compiled, [5, 0] * 9) == "x." * 9
    assert f"The graph breaks at {__file__}:{shifted.__code__.co_firstlineno + 2}" in caplog.text
    hits(compiled, [5, 0])
    with torch.compiler.set_stance("fail_on_recompile"), caplog.at_level("DEBUG", "inductor_detops"):
        caplog.clear()
        assert hits(compiled, [5, 0]) == ".." and "eager" not in caplog.text


def test_under_fullgraph_it_stays_one_graph_and_a_warning_says_what_that_costs(caplog):
    with graphs_at_most(1):
        assert hits(inductor_detops.compile(shifted, fullgraph=True), [5, 0] * 10) == "x." * 10
    assert caplog.text.count("Without fullgraph=True") == 1


def test_a_while_on_a_count_ends(caplog):
    def peel(scores):
        rounds = 0
        while (scores > 0.5).any():
            scores, rounds = scores * 0.9, rounds + 1
        return scores + rounds

    hits(inductor_detops.compile(peel), [5, 0], peel)
    assert "more than 32 times" in caplog.text


def test_a_guessed_side_that_cannot_be_compiled_is_no_error(caplog):
    def never(scores):
        if len(scores[scores > 2]):
            return scores @ torch.ones(3)
        return scores + 1

    hits(inductor_detops.compile(never), [5], never)
    assert "its usual side fails" in caplog.text


def test_a_side_that_raises_is_not_the_usual_one():
    def guarded(scores):
        if (scores > 2).any():
            raise ValueError(f"Scores of {scores.max()} are no probabilities.")
        return scores + 1

    assert hits(inductor_detops.compile(guarded, fullgraph=True), [5], guarded) == "x"


@pytest.mark.parametrize(
    "compile_it",
    [
        lambda: inductor_detops.compile(
            shifted, fullgraph=True, settings=inductor_detops.Settings(guess_branches=False)
        ),
        lambda: inductor_detops.compile(shifted, fullgraph=True, backend="eager"),
        lambda: inductor_detops.compile(shifted, fullgraph=True, options={"scalar_asserts": False}),
        lambda: torch.compile(shifted, fullgraph=True),
    ],
)
def test_nothing_is_guessed_where_it_is_not_wanted_or_would_not_be_checked(compile_it, enabled):
    with pytest.raises(Exception, match=r"[Dd]ata-dependent|would not check"):
        compile_it()(scene(5)[1])


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_never_holds_a_guess(strict, enabled):
    class Model(torch.nn.Module):
        def forward(self, scores, compiled=inductor_detops.compile(shifted)):  # noqa: B008
            return compiled(scores)

    with pytest.raises(Exception, match=r"[Dd]ata-dependent"):
        torch.export.export(Model(), (scene(5)[1],), strict=strict)


def test_a_rare_side_that_cannot_be_compiled_stays_in_eager(caplog):
    def noisy(scores):
        if len(scores[scores > 0.5]) == 0:
            print("Nothing was found.")
        return scores + 1

    assert hits(inductor_detops.compile(noisy, fullgraph=True), [3] + [0] * 6 + [3], noisy) == "x......x"
    assert "cannot be compiled" in caplog.text


def on_a_constant(scores):
    return scores + 1 if torch.isfinite(torch.tensor(0.0)) else scores


def on_a_ratio(scores):
    some, few = scores[scores > 0.2], scores[scores > 0.5]
    return scores + 1 if len(few) / (len(some) - len(few)) > 0.5 else scores


def counting_up(scores):
    kept, turns = scores[scores > 0.5], 0
    while turns < len(kept):
        turns += 1
    return scores + turns


@pytest.mark.parametrize("function", [on_a_constant, on_a_ratio, counting_up])
def test_odd_conditions_give_eagers_answer_with_no_wasted_run(function, caplog):
    hits(inductor_detops.compile(function), [3], function)
    assert "again in eager" not in caplog.text


def test_a_guess_behind_torch_cond():
    def behind_cond(scores):
        return shifted(torch.cond(scores.sum() > 0, lambda x: x * 1.1, lambda x: -x, (scores,)))

    assert hits(inductor_detops.compile(behind_cond, fullgraph=True), [3], behind_cond) == "x"
