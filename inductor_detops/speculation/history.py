"""How the guesses in one frame have fared, and what to guess when it is next compiled."""

import logging
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

log = logging.getLogger(__package__)

_IN_A_ROW = 4  # Misses at one branch, after which its other side is the usual one.
_WINDOW, _TOO_MANY = 32, 8  # More misses than that among the last calls cost more than a graph break does.
_MOST_PLANS = 3  # Each is a compilation.


@dataclass(frozen=True)
class Branch:
    """One ``if``, reached through one chain of calls. Every turn of a loop meets the same."""

    instructions: frozenset[tuple[str, int, int | None]]
    place: str


class History:
    """A compiled frame has a guard on ``plan``. So a new plan compiles again, and going back to an old one is free."""

    def __init__(self) -> None:
        self.plan = 0
        self.given_up: set[Branch] = set()
        self._plans: list[frozenset[Branch] | None] = [frozenset()]  # The flipped branches, or None if outdated.
        self._recent: deque[frozenset[Branch] | None] = deque(maxlen=_WINDOW)
        self._said: set[str] = set()
        self._before_flip: int | None = None
        self._may_flip = True

    @property
    def flipped(self) -> frozenset[Branch]:
        return self._plans[self.plan] or frozenset()

    @property
    def plans(self) -> int:
        return len(self._plans)

    def undo_flip(self, cause: str) -> bool:
        """Goes back for good, if the present plan comes from a flip."""
        if self._before_flip is None:
            return False
        self._warn(f"The other side cannot be compiled ({cause}), so the calls that take it stay in eager.")
        self.plan, self._before_flip, self._may_flip = self._before_flip, None, False
        return True

    def give_up(self, branches: Collection[Branch], reason: str) -> None:
        self.given_up.update(branches)
        self._warn(f"The graph breaks at {_places(branches)}, since {reason}.")

    def note_hit(self) -> None:
        self._recent.append(None)

    def note_miss(self, suspects: frozenset[Branch], cause: str, *, may_break: bool) -> None:
        self._warn(f"{cause} at {_places(suspects)}, so the call ran again in eager, as each such call will.")
        self._recent.append(suspects)
        recent, flipped = list(self._recent), self.flipped ^ suspects
        is_steady = self._may_flip and len(suspects) == 1 and recent[-_IN_A_ROW:] == [suspects] * _IN_A_ROW
        if is_steady and flipped in self._plans:
            self._before_flip, self.plan = self.plan, self._plans.index(flipped)
            self._recent.append(None)
        elif is_steady and len(self._plans) < _MOST_PLANS:
            self._warn(f"The branch at {_places(suspects)} keeps taking its other side, which is compiled next.")
            self._before_flip = self.plan
            self._start(flipped)
        elif len(recent) - recent.count(None) > _TOO_MANY:
            missed = frozenset().union(*filter(None, recent))
            if may_break:
                self.give_up(missed, "the data has no usual side there")
                flipped, self._plans, self._before_flip = self.flipped, [None] * len(self._plans), None
                self._start(flipped)
            else:
                advice = "Without fullgraph=True the graph would break there, which is faster."
                self._warn(f"The data has no usual side at {_places(missed)}, so many calls run in eager. {advice}")

    def _start(self, flipped: frozenset[Branch]) -> None:
        self._plans.append(flipped)
        self.plan = len(self._plans) - 1
        self._recent.clear()

    def _warn(self, message: str) -> None:
        log.log(logging.DEBUG if message in self._said else logging.WARNING, "%s", message)
        self._said.add(message)


def _places(branches: Collection[Branch]) -> str:
    return ", ".join(sorted({branch.place for branch in branches}))
