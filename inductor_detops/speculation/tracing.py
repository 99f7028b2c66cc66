"""Where Dynamo is about to jump on a condition that depends on data, it is handed the usual answer."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._compat import tracer
from .._compat.dynamo import is_exporting
from .._compat.shapes import is_known
from .attempt import Attempt, Guess, attempt
from .history import Branch
from .usual import usual

_MOST_TURNS = 32  # A `while` on a count would be traced for ever.


def on_jump(stock: Callable[..., None], tx: Any, jump: Any) -> None:
    current = attempt.get()
    if current and _is_open(tx.stack[-1].realize()) and tracer.is_plain_branch(tx, jump) and not is_exporting():
        tx.stack[-1] = _answer(current, tx, jump, tx.stack[-1].realize())
    stock(tx, jump)


def _answer(current: Attempt, tx: Any, jump: Any, condition: Any) -> Any:
    """A constant, or the condition as it is if nothing is guessed."""
    value, branch, side = tracer.value_of(condition), _branch_at(tx), usual(condition.as_proxy().node)
    if side is None or branch in current.history.given_up:
        return condition
    if getattr(value, "constant", None) is not None:  # As `torch.tensor(0.0)` is.
        return tracer.record(tx, Tensor.item, condition)
    guesses = current.guesses_in(tx.output)
    earlier = [free_unbacked_symbols(guess.holds) for guess in guesses if guess.branch == branch]
    if len(earlier) == _MOST_TURNS:
        current.give_up([branch], f"a loop comes there more than {_MOST_TURNS} times")
    if not isinstance(value, Tensor) and free_unbacked_symbols(value) in earlier:
        current.give_up([branch], "a loop runs for as long as the data says")
    side = bool(side) != (branch in current.history.flipped)
    side = side != _raises(tx, jump, side)
    guesses.append(Guess(branch, _assume(tx, condition, side), tracer.may_break(tx)))
    return tracer.ConstantVariable.create(side)


def _is_open(condition: Any) -> bool:
    """Whether Dynamo cannot tell its truth."""
    if isinstance(condition, tracer.SymNodeVariable):
        truth = _truth(condition.sym_num)
        return bool(free_unbacked_symbols(truth)) and not is_known(truth) and not is_known(torch.sym_not(truth))
    return type(condition) is tracer.TensorVariable and is_known(tracer.value_of(condition).numel() == 1)


def _truth(number: Any) -> Any:
    return number if isinstance(number, torch.SymBool) else number != 0


def _branch_at(tx: Any) -> Branch:
    frames = tracer.frames_of(tx)
    places = frozenset((each.f_code.co_filename, each.lineno, each.current_instruction.offset) for each in frames)
    return Branch(places, f"{tx.f_code.co_filename}:{tx.lineno}")


def _raises(tx: Any, jump: Any, side: bool) -> bool:
    """Whether that side leads straight to a ``raise``."""
    start = tx.indexof[jump.target] if side == jump.opname.endswith("TRUE") else tx.instruction_pointer
    straight = itertools.takewhile(
        lambda step: not step.target and "RETURN" not in step.opname, tx.instructions[start:]
    )
    return any(step.opname == "RAISE_VARARGS" for step in straight)


def _assume(tx: Any, condition: Any, side: bool) -> Any:
    """Lets the rest of the trace rely on the guess, and returns the guess in terms of symbols."""
    if isinstance(condition, tracer.TensorVariable):
        agrees = tracer.record(tx, operator.eq, tracer.record(tx, Tensor.bool, condition), side)
        holds = tracer.record(
            tx, operator.gt, tracer.record(tx, Tensor.item, tracer.record(tx, Tensor.long, agrees)), 0
        )
    elif isinstance(condition.sym_num, torch.SymBool):
        holds = condition if side else tracer.record(tx, torch.sym_not, condition)
    else:
        holds = tracer.record(tx, operator.ne if side else operator.eq, condition, 0)
    expression = holds.sym_num.node.expr
    tracer.record(tx, torch._check, holds)
    return expression
