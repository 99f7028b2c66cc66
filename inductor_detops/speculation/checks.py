"""Inductor checks each guess as soon as its numbers are known, and runs nothing that follows before the check."""

import re
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._compat.inductor import GraphLowering, config, ir
from .attempt import Guess, current_guesses

_MESSAGE = "inductor_detops guessed wrong at branch "


def failed_guess(error: Exception) -> int | None:
    """The number of the guess whose check raised this. The C++ wrapper can raise nothing but a text."""
    return int(found[1]) if (found := re.search(rf"{_MESSAGE}(\d+)", str(error))) else None


def _guesses_for(graph: Any) -> list[Guess]:
    is_forward = type(graph) is GraphLowering and not (graph.is_backward or graph.is_const_graph)
    return current_guesses() if is_forward else []


def add_checks(stock: Callable[..., None], graph: Any, node: Any, bound: Any) -> None:
    """They come before Inductor's own assertions, which by now take the guess for granted."""
    known = vars(graph).setdefault("detops_bound", set())
    for number, guess in enumerate(_guesses_for(graph)):
        if (missing := set(free_unbacked_symbols(guess.holds)) - known) and missing.issubset(bound):
            check = ir.AssertScalar(guess.holds, f"{_MESSAGE}{number}")
            graph.register_buffer(check, set_name=True)
            graph.register_operation(check)
    known.update(bound)
    stock(graph, node, bound)


def order_after_checks(stock: Callable[..., str], graph: Any, operation: Any) -> str:
    """Nothing reads an assertion, so the scheduler would be free to move a kernel, or a write to an input, above it."""
    name = stock(graph, operation)
    if _guesses_for(graph):
        if last := getattr(graph, "detops_last_check", None):
            graph.additional_buffer_deps[name].add(last.get_name())
        if isinstance(operation, ir.AssertScalar):
            graph.detops_last_check = operation
    return name


def require_checks(stock: Callable[..., Any], graph: Any, *args: Any) -> Any:
    result = stock(graph, *args)
    for guess in _guesses_for(graph):
        if not (config.scalar_asserts and graph.detops_bound.issuperset(free_unbacked_symbols(guess.holds))):
            raise RuntimeError(f"Inductor would not check the guess at {guess.branch.place}.")
    return result
