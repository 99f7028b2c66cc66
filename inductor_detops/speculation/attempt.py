"""The guesses in the frame that this thread is compiling."""

from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from .._compat.tracer import restart
from .history import Branch, History


@dataclass(frozen=True)
class Guess:
    branch: Branch
    holds: Any  # A sympy condition on unbacked symbols.
    may_break: bool


@dataclass
class Attempt:
    history: History
    output: Any = None  # Dynamo's graph. There is a new one whenever it starts the frame again.
    guesses: list[Guess] = field(default_factory=list)

    def guesses_in(self, output: Any) -> list[Guess]:
        if output is not self.output:
            self.output, self.guesses = output, []
        return self.guesses

    def give_up(self, branches: Collection[Branch], reason: str) -> NoReturn:
        self.history.give_up(branches, reason)
        restart(self.output)


attempt: ContextVar[Attempt | None] = ContextVar("inductor_detops_attempt", default=None)


def current_guesses() -> list[Guess]:
    return found.guesses if (found := attempt.get()) else []
