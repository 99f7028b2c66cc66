"""Tracing and lowering use one core. The others can meanwhile build what is already known to be needed."""

import contextvars
import inspect
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import torch

from .._compat import builds
from .._compat.dynamo import convert_frame, eval_frame, is_inductor
from .._core import scope
from .._core.registry import Registry

Submit = Callable[[Callable[[], None]], object]

_prepared = False
_IS_POSIX = os.name == "posix"

if _IS_POSIX:  # We start the pool even where the cache has everything, and Inductor would not.
    os.register_at_fork(after_in_child=builds.forget_threads)


def early_toolchain(registry: Registry) -> None:
    """Inductor probes the C++ compiler and precompiles its header while the process's first frame is traced."""
    registry.wrap(convert_frame, "_compile", _preparing)


def start_build(types: list[str], source: str) -> None:
    """Of a kernel that the graph being lowered will ask for, in these very words."""
    if builds.get_compile_threads() > 1:
        _in_the_background(types, source)


def start_builds_in_turn(kernels: list[tuple[list[str], str]]) -> None:
    """Of kernels that will be asked for much later. They take one core, and so do not slow the compilation."""
    if builds.get_compile_threads() > 1:
        queue = ThreadPoolExecutor(1)
        for types, source in kernels:
            _in_the_background(types, source, submit=queue.submit)


def _in_the_background(types: list[str], source: str, submit: Submit = lambda work: work()) -> Future[None]:
    """Nobody reads an error here, and nothing keeps it. The graph builds what is missing when it asks for it."""
    with scope.entered(scope.current()):
        return builds.AsyncCompile.pool().submit(contextvars.copy_context().run, _build, types, source, submit)


def _build(types: list[str], source: str, submit: Submit) -> None:
    """Without a source, only what every kernel needs."""
    missing: list[Any] = []
    with _uninterrupted():
        builds.load_later(types, source, submit_fn=missing.append)
    if source and missing:
        submit(missing[0])


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C raises in the main thread alone, but ends every compiler. Inductor would take a probe that ended so for
    an instruction set that does not work, and cache code for a narrower one. Processes inherit their thread's mask.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT}) if _IS_POSIX else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _preparing(stock: Any, *args: Any, **kwargs: Any) -> Any:
    global _prepared
    if _prepared or not _will_build(inspect.signature(stock).bind(*args, **kwargs).arguments["compiler_fn"]):
        return stock(*args, **kwargs)
    _prepared = True
    job = _in_the_background([], "")
    try:
        return stock(*args, **kwargs)
    finally:
        wait([job])  # What runs next may be outside the scope, where probes take no lock.


def _will_build(compiler: Any) -> bool:
    """With the toolchain that is configured now. A backend's own options apply only once it is called."""
    backend: Any = eval_frame.innermost_backend(compiler)
    backend = getattr(backend, "compiler_fn", backend)
    backend = getattr(backend, "inner", backend)
    if not is_inductor(backend) or any(name.startswith(("cpp", "compile_threads")) for name in backend.config):
        return False
    return builds.get_compile_threads() > 1 and not torch.cuda.is_initialized()
