"""Whether the package acts on what this thread is tracing or compiling, and with which settings. Every hook asks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch

from .._compat.dynamo import CompileContext

process = SimpleNamespace(settings=None)  # Those of `enable()`.
_here: ContextVar[Any] = ContextVar("inductor_detops", default=None)


def current() -> Any:
    """The ``Settings`` that apply, or None where the package must behave as if it were absent."""
    return _here.get() or getattr(CompileContext.try_get(), "detops_settings", None) or process.settings


@torch.compiler.assume_constant_result
def is_active() -> bool:
    """For code that Dynamo traces. It needs no guard, since no two scopes share compiled code."""
    return current() is not None


@contextmanager
def entered(settings: Any) -> Iterator[None]:
    token = _here.set(settings)
    try:
        yield
    finally:
        _here.reset(token)


def extend_to_backward() -> None:
    """PyTorch restores a graph's ``CompileContext`` to compile its backward, whenever and wherever that happens."""
    vars(CompileContext.get())["detops_settings"] = current()
