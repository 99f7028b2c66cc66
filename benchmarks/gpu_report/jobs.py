"""A piece of work that can fail by itself, and what comes of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Result = dict[str, Any]  # With a "status", one of those below, and a "note".
PASSED, WRONG, FAILED, HUNG, LEFT_OUT = "passed", "wrong", "failed", "hung", "left out"


@dataclass(frozen=True)
class Outcome:
    """
    Attributes:
        problem: What is wrong with the result. It is timed all the same.
        measure: Takes one turn of timing, when nothing else runs, and gives milliseconds by name.
    """

    facts: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    measure: Callable[[], dict[str, float]] | None = None


@dataclass(frozen=True)
class Job:
    """
    Attributes:
        prepare: Compiles and checks, beside other jobs. It is pickled.
        seconds: After this long it counts as hung.
        alone: It needs a process that no other job uses.
    """

    stage: str
    name: str
    prepare: Callable[[], Outcome]
    seconds: float = float("inf")
    alone: bool = False
