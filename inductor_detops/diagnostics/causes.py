"""Group Dynamo's break events by the place that caused them."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..integrations import stand_in
from .findings import Break
from .idioms import Fix, heads_loop_around, lines_ahead, recognise
from .places import is_library, own_frame, place_of
from .recording import BreakEvent, Frame

_ENABLE = "inductor_detops.enable() removes this break."


@dataclass(eq=False)
class Cause:
    """A place, the event that first showed it, and every event that follows from it."""

    frame: Frame
    events: list[BreakEvent] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, int]:
        return self.frame.file, self.frame.line

    @property
    def first(self) -> BreakEvent:
        return self.events[0]


def find_causes(events: Sequence[BreakEvent]) -> list[Cause]:
    causes: dict[tuple[str, int], Cause] = {}
    for event in events:
        frame = own_frame(event.stack)
        cause = causes.get((frame.file, frame.line)) or _earlier_cause(event, list(causes.values()))
        if cause is None:
            cause = causes[frame.file, frame.line] = Cause(frame)
        cause.events.append(event)
    return list(causes.values())


def _earlier_cause(event: BreakEvent, causes: list[Cause]) -> Cause | None:
    # Once a call has broken the graph, Dynamo tries whatever that call runs: a logging handler, say.
    for cause in causes:
        if any(earlier.stack[-1] == cause.frame for earlier in cause.events) and cause.frame in event.stack[:-1]:
            return cause
    if event.follow_on:
        # It follows from a break in its own function, or else in the nearest caller that has one.
        for frame in reversed(event.stack):
            for cause in reversed(causes):
                if any(_function(earlier.root) == _function(frame) for earlier in cause.events):
                    return cause
    return None


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function


def _given_up(cause: Cause) -> list[Frame]:
    """The user's functions that run in eager and reach the cause. A generator that such a one calls never does."""
    reaching = {
        _function(event.root) for event in cause.events if any((f.file, f.line) == cause.key for f in event.stack)
    }
    roots = [event.root for event in cause.events if event.gives_up]
    return [root for root in roots if _function(root) in reaching and not is_library(root.file)]


def describe(cause: Cause, enabled_causes: Sequence[Cause] | None, eager_seconds: float | None) -> Break:
    """The entry for ``cause``. ``enabled_causes`` are those found under ``enable()``, if that was tried."""
    # What is left here once enable() has done its part is what the user has to fix.
    remaining = _remaining(cause, enabled_causes or ()) or cause
    removed = None if enabled_causes is None else _is_removed(cause, remaining, enabled_causes)
    fix = recognise(remaining.frame, remaining.first.kind, remaining.first.context)
    if removed and fix and fix.rewrite and not fix.needs_enable:
        fix = Fix(fix.idiom, f"{_ENABLE} Or: {fix.advice}", fix.rewrite)
    elif removed:
        fix = Fix(None, _ENABLE)
    elif remaining.first.retry and "capture_" in " ".join(remaining.first.hints):
        fix = Fix(None, _after_a_retry(remaining.first.retry))
    elif fix is None:
        fix = Fix(None, _general_advice(remaining.first))

    given_up = _given_up(cause)
    if any(root.function == cause.frame.function for root in given_up) and (ahead := lines_ahead(cause.frame)):
        places = ", ".join(f"{line} ({idiom})" for line, idiom in ahead.items())
        fix = replace(fix, advice=f"{fix.advice} Dynamo did not get to these lines, which may break too: {places}.")
    return Break(
        **vars(place_of(cause.frame)),
        reason=_reason(cause.first),
        fix=fix_text(fix),
        advice=fix.advice,
        idiom=fix.idiom,
        rewrite=fix.rewrite,
        link=remaining.first.link,
        removed_by_enable=removed,
        frames_split=len({_function(e.root) for e in cause.events if e.root.file != stand_in.__file__}),
        left_in_eager=tuple(dict.fromkeys(root.function for root in given_up)),
        stack=tuple(map(place_of, cause.first.stack)),
        eager_seconds=eager_seconds,
    )


def fix_text(fix: Fix) -> str:
    return f"{fix.advice}\n{textwrap.dedent(fix.rewrite.text)}" if fix.rewrite else fix.advice


def _remaining(cause: Cause, enabled_causes: Sequence[Cause]) -> Cause | None:
    """The break under ``enable()`` at the same line, or else at the head of a loop around it."""
    same = [other for other in enabled_causes if other.key == cause.key]
    around = [other for other in enabled_causes if heads_loop_around(other.frame, cause.frame)]
    return next(iter(same + around), None)


def _is_removed(cause: Cause, remaining: Cause, enabled_causes: Sequence[Cause]) -> bool | None:
    if remaining is not cause:
        return False if remaining.key == cause.key else None
    # A break does not show in a function that Dynamo has already given up.
    for other in enabled_causes:
        for event in other.events:
            same_function = _function(event.root) == _function(cause.frame)
            stopped = next((frame.line for frame in event.stack if frame.function == event.root.function), 0)
            if event.gives_up and same_function and stopped <= cause.frame.line:
                return None
    return True


def _reason(event: BreakEvent) -> str:
    if event.kind == "Dynamic shape operator":
        return f"The size of the result of {event.context.removesuffix('.default')} depends on data."
    if event.kind == "Data-dependent branching":
        subject = "a size or number that depends on data" if "SymNode" in event.context else "a tensor's value"
        return f"Python branches on {subject}."
    if event.kind == "Data-dependent guard":
        return "Python needs the value of a size or number that depends on data."
    if event.kind == "Data dependent operator" or event.kind.startswith("Unsupported Tensor.item()"):
        return "A tensor's value is read into Python."
    detail = " ".join(event.explanation.split("\n\n")[0].split())
    kind = event.kind[:1].upper() + event.kind[1:]
    return textwrap.shorten(f"{kind}: {detail}" if detail and detail != event.kind else kind, 240, placeholder=" ...")


def _after_a_retry(place: str) -> str:
    """Dynamo's hint would be to capture such numbers, which is what failed."""
    return (
        f"PyTorch failed on a data-dependent number at {place}, so this function was compiled again with a break at "
        "each such number. Move that line to a function of its own under torch.compiler.disable, and only it breaks."
    )


def _general_advice(event: BreakEvent) -> str:
    if event.kind == "Data-dependent guard":
        return (
            "If you know the answer, state it beforehand with torch._check(condition). "
            "Otherwise keep the value in a tensor, or pad to a fixed size."
        )
    hints = [" ".join(hint.split()) for hint in event.hints[:3]]
    return " ".join(hints) or "Dynamo gives no hint. Move this line out of the compiled function."
