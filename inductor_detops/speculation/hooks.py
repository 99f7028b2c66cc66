"""The way of speculation into Dynamo and Inductor."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._compat import tracer
from .._compat.dynamo import config, convert_frame, set_config
from .._compat.inductor import GraphLowering
from .._core.registry import Registry
from . import checks, rerun
from .attempt import Attempt, attempt
from .history import History
from .tracing import on_jump


def speculation(registry: Registry) -> None:
    """Under `inductor_detops.compile`, a branch on a count or on finiteness is [guessed and checked](branches.md)."""
    for translator in tracer.TRANSLATORS:
        table = enumerate(translator.dispatch_table)
        hooked = [registry.scoped(step, on_jump) if opcode in tracer.JUMPS else step for opcode, step in table]
        registry.set(translator, "dispatch_table", hooked)
    registry.wrap(convert_frame, "_compile", _or_without_guesses)
    registry.wrap(tracer.OutputGraph, "call_user_compiler", rerun.compile_checked)
    registry.wrap(tracer.PyCodegen, "make_call_generated_code", rerun.call_checked)
    registry.wrap(GraphLowering, "create_deferred_runtime_asserts", checks.add_checks)
    registry.wrap(GraphLowering, "register_operation", checks.order_after_checks)
    registry.wrap(GraphLowering, "run", checks.require_checks)


@contextmanager
def guessing(history: History | None) -> Iterator[None]:
    """For the compilation of one frame. With None, nothing is guessed."""
    token = attempt.set(Attempt(history) if history else None)
    try:
        yield
    finally:
        attempt.reset(token)


def _or_without_guesses(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """The side that was guessed may be one that cannot be compiled, and that the data never takes."""
    current = attempt.get()
    if not (current and config.capture_scalar_outputs):
        with guessing(None):
            return stock(*args, **kwargs)
    history, current.guesses = current.history, []
    # Each plan has graphs of its own, which must not use up those that the user allows for other reasons.
    restore = set_config("recompile_limit", config.recompile_limit * history.plans)
    try:
        return stock(*args, **kwargs)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if not history.undo_flip(cause):
            if not current.guesses or inspect.signature(stock).bind(*args, **kwargs).arguments["one_graph"]:
                raise
            history.give_up({guess.branch for guess in current.guesses}, f"its usual side fails ({cause})")
    finally:
        restore()
    return _or_without_guesses(stock, *args, **kwargs)
