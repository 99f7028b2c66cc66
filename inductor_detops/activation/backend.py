"""``torch.compile(model, backend="detops")``: Inductor, with the package enabled."""

import logging
from collections.abc import Callable
from typing import Any

from .switch import enable, is_enabled

log = logging.getLogger(__name__)


def _compile(graph: Any, inputs: list[Any], *, mode: str | None = None, options: Any = None) -> Callable[..., Any]:
    from .._compat.dynamo import as_backend

    if not is_enabled():
        log.warning('inductor_detops was disabled after backend="detops" was named, so stock Inductor compiles this.')
    return as_backend("inductor", mode, options)(graph, inputs)


def __getattr__(name: str) -> Any:
    # A backend is first called after tracing, which is too late for the stand-ins. The one thing that torch.compile
    # does earlier is to load the entry point, so that is what enables the package. disable() makes Dynamo forget the
    # loaded entry point, and naming the backend again comes back here.
    if name != "detops":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    enable()
    return _compile
