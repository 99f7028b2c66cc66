"""What a compilation is doing: in the log, and on a terminal once it has taken a while."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any

from torch.fx import GraphModule

from .._compat import tracer
from .._compat.dynamo import convert_frame
from .._compat.inductor import compile_fx
from .._core.registry import Registry

log = logging.getLogger("inductor_detops.progress")

QUIET_SECONDS = 5.0


class _Compilation:
    def __init__(self, activity: str) -> None:
        self.activity, self.start, self.is_shown = activity, time.monotonic(), False

    def show(self) -> None:
        self.is_shown = True
        print(f"inductor_detops: [{time.monotonic() - self.start:3.0f} s] {self.activity}", file=sys.stderr, flush=True)


_current: ContextVar[_Compilation | None] = ContextVar("inductor_detops_progress", default=None)


@contextmanager
def stage(activity: str) -> Iterator[None]:
    """The outermost stage is the compilation. One within it lasts until the next begins."""
    if compilation := _current.get():
        if activity != compilation.activity:
            log.info("%s", activity)
            compilation.activity = activity
            if compilation.is_shown:
                compilation.show()
        yield
        return
    log.info("%s", activity)
    token = _current.set(compilation := _Compilation(activity))
    timer = threading.Timer(QUIET_SECONDS, compilation.show)
    # Whoever has asked for more gets it from the log, and whoever has asked for less gets nothing.
    if log.getEffectiveLevel() == logging.WARNING and getattr(sys.stderr, "isatty", bool)():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _current.reset(token)


def progress(registry: Registry) -> None:
    """A long compilation [names its stages](compile-time.md#progress) on a terminal."""
    registry.wrap(convert_frame, "_compile", _tracing)
    registry.wrap(tracer.OutputGraph, "call_user_compiler", _decomposing)
    registry.wrap(compile_fx, "fx_codegen_and_compile", _generating)


def _tracing(stock: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
    with stage(f"tracing {getattr(code, 'co_qualname', code.co_name)}"):
        return stock(code, *args, **kwargs)


def _decomposing(stock: Any, output: Any, module: GraphModule, *args: Any) -> Any:
    with stage(f"compiling a graph of {len(module.graph.nodes):,} nodes, or loading it from the cache"):
        return stock(output, module, *args)


def _generating(stock: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    with stage(f"generating code for the {'backward' if kwargs.get('is_backward') else 'forward'} pass"):
        return stock(module, *args, **kwargs)
