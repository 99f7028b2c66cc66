"""Dynamo's configuration, caches and table of backends."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.backends import registry as backends
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..registry import Registry
from .onnx import exporter_lacks_our_ops

__all__ = ["guard_scalar", "inductor_backend", "install", "is_same_function", "is_tracing_here"]


def install(registry: Registry) -> None:
    torch._dynamo.reset()
    registry.on_undo(torch._dynamo.reset)
    # Without these, plain torch.compile breaks the graph at every op whose result's size depends on data.
    for name in ("capture_dynamic_output_shape_ops", "capture_scalar_outputs"):
        _set_default(registry, torch._dynamo.config, name, True)
    registry.on_undo(lambda: backends._COMPILER_FNS.pop("detops", None))


def _set_default(registry: Registry, config: Any, name: str, value: object) -> None:
    """Assigning to a config entry reaches this thread only, so its default changes too."""
    entry = config._config[name]
    before = entry.user_override.get()

    def restore() -> None:
        # A `config.patch` in between has left our value behind as this thread's own.
        setattr(config, name, None)  # Clears the config's caches.
        entry.user_override.set(before)

    registry.on_undo(restore)
    registry.set_attr(entry, "default", value)
    setattr(config, name, value)


def inductor_backend(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """What ``torch.compile`` builds for ``backend="inductor"``. ``dynamic=`` has had its effect in Dynamo by then."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def is_tracing_here() -> bool:
    """``torch.compiler.is_compiling()`` for this thread alone, but for an ONNX export that cannot take our ops."""
    if torch.compiler.is_dynamo_compiling():
        return True
    faking = torch.compiler.is_compiling() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return bool(faking) and not exporter_lacks_our_ops()


def is_same_function(found: Any, function: Any) -> bool:
    """While non-strict export traces, a wrapper stands in the place of each function marked with ``torch.fx.wrap``."""
    if found is function:
        return True
    is_wrapper = hasattr(found, "_fx_already_patched") or hasattr(found, "_Patcher__fx_already_patched")  # 2.16, 2.14
    return is_wrapper and is_same_function(found.__wrapped__, function)
