"""The libraries that the package knows, and the installing of their stand-ins."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._compat.dynamo import convert_frame
from .._core.registry import Registry
from .stand_in import StandIn, install_stand_in

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Integration:
    library: str
    versions: str
    stand_ins: list[StandIn] = field(default_factory=list)

    def stand_in(
        self, target: str, *fingerprints: str, helpers: tuple[str, ...] = (), keeps: tuple[str, ...] = ()
    ) -> Callable[[Function], Function]:
        """A decorator, whose function is traced in place of ``target`` from now on. docs/extending.md has the rules."""

        def register(function: Function) -> Function:
            self.stand_ins.append(StandIn(target, function, fingerprints, helpers, keeps))
            install_pending()
            return function

        return register


INTEGRATIONS: list[Integration] = []
_installed: dict[Registry, set[StandIn]] = {}  # Empty while the package has no hooks in place.


def register_integration(library: str, *, versions: str) -> Integration:
    """It applies if ``library`` has been imported by the next ``compile`` or ``enable``. ``versions`` is for people."""
    INTEGRATIONS.append(Integration(library, versions))
    return INTEGRATIONS[-1]


def stand_ins(registry: Registry) -> None:
    """The functions listed below are replaced while, and only while, they are traced."""
    registry.set(_installed, registry, set())


def install_pending() -> None:
    """Those of a library that has been imported since, and those whose target a user had replaced at the time."""
    with convert_frame.compile_lock:
        wanted = [each for known in INTEGRATIONS if known.library in sys.modules for each in known.stand_ins]
        for registry, done in _installed.items():
            done.update(each for each in wanted if each not in done and install_stand_in(registry, each))
