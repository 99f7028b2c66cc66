"""Dynamo's configuration, locks and wrappers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import entry_points
from typing import Any

import torch
from torch._dynamo import config, convert_frame, eval_frame, types
from torch._dynamo.backends import registry as backends
from torch._dynamo.comptime import comptime
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import CompileContext
from torch.export import _trace as export_tracer
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._config_module import _UNSET_SENTINEL as UNSET

from .onnx import exporter_lacks_our_ops


def set_config(name: str, value: object) -> Callable[[], None]:
    """Returns what undoes it. ``config.patch`` would leave the default behind as if the user had set it."""
    entry = config._config[name]  # type: ignore[attr-defined]
    by_thread = isinstance(entry.user_override, ContextVar)  # Not in torch 2.11.
    before = entry.user_override.get() if by_thread else entry.user_override
    setattr(config, name, value)
    return lambda: setattr(config, name, before)


@contextmanager
def configured(name: str, value: object) -> Iterator[None]:
    restore = set_config(name, value)
    try:
        yield
    finally:
        restore()


def unload_backend(name: str) -> None:
    if backends._COMPILER_FNS.pop(name, None):  # An older torch has forgotten the entry point by now.
        backends._BACKENDS.update(
            (point.name, point) for point in entry_points(group="torch_dynamo_backends", name=name)
        )


def as_backend(backend: Any, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None = None) -> Any:
    """What ``torch.compile`` makes of these arguments."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


def is_inductor(backend: Any) -> bool:
    return type(backend) is torch._TorchCompileInductorWrapper


def output_graph_of(context: Any) -> Any:
    """For a function that ``comptime`` calls."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def is_tracing_here() -> bool:
    """``torch.compiler.is_compiling()`` for this thread alone, but for an ONNX export that cannot take our ops."""
    if torch.compiler.is_dynamo_compiling():
        return True
    faking = torch.compiler.is_compiling() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return bool(faking) and not exporter_lacks_our_ops()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Dynamo in torch 2.11 takes ``torch.compiler.is_exporting()`` for true under ``torch.compile`` as well."""
    return torch.compiler.is_exporting()
