"""The functions of a library whose work some code of ours takes over, and whether they are still what it knows."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .patches import Slot, fingerprint, is_overridden, is_stock, reachable, slot_of


@dataclass(frozen=True)
class KnownCode:
    target: str  # module:qualified.name
    fingerprints: tuple[str, ...] = ()  # Those that it accepts, of the target and the helpers together.
    helpers: tuple[str, ...] = ()  # Others whose logic is repeated or relied on. By default in the target's module.
    keeps: tuple[str, ...] = ()  # Names in the target that are still called as the target does. They may be patched.

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    @property
    def sources(self) -> list[str]:
        return [self.target, *(helper if ":" in helper else f"{self.module}:{helper}" for helper in self.helpers)]

    def survey(self) -> tuple[list[Slot], str | None]:
        """The functions whose work is taken over, and why it cannot be at present, if it cannot."""
        slots: list[Slot] = []
        try:
            seen: set[Slot] = set()
            for source in self.sources:
                library = source.partition(":")[0].partition(".")[0]
                for owner, name in reachable(slot_of(source), library, self.keeps, seen):
                    slots.append((owner, name))
                    if len(slots) > 1 and not is_stock((owner, name), library):
                        return slots, f"{owner.__name__}.{name} has been replaced"
            is_known = not self.fingerprints or fingerprint(*self.sources) in self.fingerprints
        except (AttributeError, ImportError, OSError, SyntaxError):
            is_known = False
        return slots, None if is_known else "the installed code is not what its stand-in was written for"

    def step_aside(self, reason: str) -> None:
        message = f"inductor_detops leaves {self.target} alone: {reason}. Results stay right, but the graph may break."
        warnings.warn(message, stacklevel=1)

    def watch(self) -> Callable[..., bool]:
        """For code that runs outside a graph, where Dynamo guards nothing: a test that is cheap enough for each call.

        The target is a method. The test says whether it is as known, and is what the object given, if any, would run.
        """
        seen: dict[Slot, Any] = {}
        objection = None

        def holds(instance: Any = None) -> bool:
            nonlocal seen, objection
            if not seen or any(getattr(*slot, None) != value for slot, value in seen.items()):
                slots, objection = self.survey()
                seen = {slot: getattr(*slot, None) for slot in slots}
                if slots and not is_stock(slots[0], self.library):
                    objection = "it has been replaced"
            reason = objection
            if not (reason or instance is None or isinstance(instance, next(iter(seen))[0])):
                reason = f"the model has a {type(instance).__name__} there"
            for owner, name in () if reason else seen:
                if isinstance(owner, type) and isinstance(instance, owner) and is_overridden(instance, owner, name):
                    reason = f"{type(instance).__name__} overrides {name}"
            if reason:
                self.step_aside(reason)
            return not reason

        return holds
