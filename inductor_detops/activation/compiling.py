"""``inductor_detops.compile``: the package, for one model alone."""

import functools
from typing import Any

import torch

from .._core.settings import Settings
from ..integrations.entries import compile_entry
from .switch import active_settings, checked_import


def compile(model: Any = None, *, settings: Settings | None = None, **options: Any) -> Any:
    """``torch.compile``, with the package acting on this model alone: its recompilations and its backward pass too.

    Other models, other threads and eager calls stay as they are without the package. It is also a decorator.
    An Ultralytics model or a detectron2 predictor gives a copy that shares its weights and predicts as it does.

    Args:
        settings: By default those of ``enable()`` if that is in effect, and otherwise ``Settings()``.
        options: Those of ``torch.compile``, such as ``fullgraph``, ``dynamic``, ``mode`` and ``options``.

    Raises:
        UnsupportedEnvironmentError: torch or torchvision is unsupported, or there is no C++ compiler.
    """
    if not isinstance(settings, Settings | None):
        raise TypeError(f"compile() takes an inductor_detops.Settings as settings, but got {settings!r}.")
    if model is None:
        return functools.partial(compile, settings=settings, **options)
    settings, inner = settings or active_settings() or Settings(), options.pop("backend", None)
    backend = checked_import("scoped_backend").ScopedBackend.of(settings, inner, options)
    return compile_entry(model, functools.partial(_compile_callable, backend, options))


def _compile_callable(backend: Any, options: dict[str, Any], function: Any) -> Any:
    scoped = checked_import("scoped_backend")
    with scoped.scope.entered(backend.settings):
        compiled = torch.compile(function, backend=backend, **options)
    if compiled is not function:
        scoped.claim(function)
        vars(compiled).update(_detops_settings=backend.settings)
    return compiled


def settings_of(compiled: Any) -> Settings | None:
    """Those that :func:`compile` gave this model, if it is a result of that."""
    return getattr(compiled, "__dict__", {}).get("_detops_settings")
