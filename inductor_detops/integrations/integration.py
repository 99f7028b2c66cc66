"""The libraries that the package knows, and the installing of their stand-ins."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._compat.dynamo import convert_frame, export_tracer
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
            self.stand_ins.append(StandIn(target, fingerprints, helpers, keeps, function=function))
            install_pending()
            return function

        return register


INTEGRATIONS: list[Integration] = []
_installed: dict[Registry, set[StandIn]] = {}  # Empty while the package has no hooks in place.
_refused: set[StandIn] = set()  # They have warned once, and must not at every frame.


def register_integration(library: str, *, versions: str) -> Integration:
    """Each stand-in applies once something has imported its target's module. ``versions`` is for people."""
    INTEGRATIONS.append(Integration(library, versions))
    return INTEGRATIONS[-1]


def stand_ins(registry: Registry) -> None:
    """The functions listed below are replaced while, and only while, they are traced."""
    registry.set(_installed, registry, set())
    registry.wrap(convert_frame, "_compile", _with_new_libraries)
    registry.wrap(export_tracer, "_export", _with_new_libraries)


def _with_new_libraries(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with convert_frame.compile_lock:
        seen = {each for done in _installed.values() for each in done} | _refused
        _install([each for each in _wanted() if each not in seen])
    return stock(*args, **kwargs)


def install_pending() -> None:
    """Those of a module that has been imported since, and those whose target a user had replaced at the time."""
    with convert_frame.compile_lock:
        _install(_wanted())


def _wanted() -> list[StandIn]:
    return [each for known in INTEGRATIONS for each in known.stand_ins if each.module in sys.modules]


def _install(wanted: list[StandIn]) -> None:
    for registry, done in _installed.items():
        for each in wanted:
            if each not in done:
                (done if install_stand_in(registry, each) else _refused).add(each)
