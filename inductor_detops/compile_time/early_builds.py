"""Tracing and lowering use one core. The others can meanwhile build what is already known to be needed."""

import contextvars
import inspect
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from .._compat import builds
from .._compat.dynamo import convert_frame, eval_frame, is_inductor
from .._core import scope
from .._core.registry import Registry

_prepared = False


def early_toolchain(registry: Registry) -> None:
    """Inductor probes the C++ compiler and precompiles its header while the process's first frame is traced."""
    registry.wrap(convert_frame, "_compile", _preparing)


def start_build(types: list[str], source: str) -> None:
    """Of a kernel that the graph being lowered will ask for, in these very words."""
    if builds.get_compile_threads() > 1:
        _in_the_background(types, source, submit_fn=builds.AsyncCompile.submit)


def start_builds_in_turn(kernels: list[tuple[list[str], str]]) -> None:
    """Of kernels that will be asked for much later. They take one core, and so do not slow the compilation."""
    if builds.get_compile_threads() > 1:
        queue = ThreadPoolExecutor(1)
        for types, source in kernels:
            _in_the_background(types, source, submit_fn=queue.submit)


def _in_the_background(*args: Any, **kwargs: Any) -> Future[Any]:
    """Nobody reads an error here: the graph meets it again when it asks for its kernels."""
    with scope.entered(scope.current()):
        return builds.AsyncCompile.pool().submit(contextvars.copy_context().run, builds.load_later, *args, **kwargs)


def _preparing(stock: Any, *args: Any, **kwargs: Any) -> Any:
    global _prepared
    if _prepared or not _will_build(inspect.signature(stock).bind(*args, **kwargs).arguments["compiler_fn"]):
        return stock(*args, **kwargs)
    _prepared = True
    job = _in_the_background([], "")  # Nothing is built until a kernel is asked for.
    result = stock(*args, **kwargs)
    wait([job])  # What runs next may be outside the scope, where probes take no lock.
    return result


def _will_build(compiler: Any) -> bool:
    """With the toolchain that is configured now. A backend's own options apply only once it is called."""
    backend: Any = eval_frame.innermost_backend(compiler)
    backend = getattr(backend, "compiler_fn", backend)
    backend = getattr(backend, "inner", backend)
    if not is_inductor(backend) or any(name.startswith(("cpp", "compile_threads")) for name in backend.config):
        return False
    return builds.get_compile_threads() > 1 and not torch.cuda.is_initialized()
