"""Switching the package on and off for the whole process."""

import threading
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from . import environment
from .registry import Registry
from .settings import Settings


@dataclass(frozen=True)
class _Installation:
    settings: Settings
    registry: Registry


_lock = threading.RLock()
_active: _Installation | None = None


def enable(settings: Settings | None = None) -> AbstractContextManager[object]:
    """Makes ``torch.compile`` and ``torch.export`` use this package, in every thread.

    It takes effect at once. Used in a ``with`` statement, it puts the earlier state back at the end. A call that
    changes nothing is free; any other discards what Dynamo has compiled so far, which was compiled for the old state.

    Args:
        settings: By default the present ones, or ``Settings()`` if the package is not enabled.

    Raises:
        UnsupportedEnvironmentError: torch or torchvision is unsupported, or there is no C++ compiler.
    """
    if not isinstance(settings, Settings | None):
        raise TypeError(f"enable() takes an inductor_detops.Settings, but got {settings!r}.")
    with _lock:
        before = active_settings()
        _switch_to(settings or before or Settings())
    restore = ExitStack()
    restore.callback(_switch_to, before)
    return restore


def disable() -> None:
    """Undoes all that :func:`enable` changed, and discards what Dynamo has compiled since."""
    _switch_to(None)


def is_enabled() -> bool:
    return _active is not None


def active_settings() -> Settings | None:
    return _active.settings if _active else None


def _switch_to(settings: Settings | None) -> None:
    global _active
    with _lock:
        if settings == active_settings():
            return
        if _active:
            _active.registry.undo()
            _active = None
        if settings:
            _active = _Installation(settings, _install(settings))


def _install(settings: Settings) -> Registry:
    environment.check_torch()
    environment.check_torchvision()
    environment.check_compiler()
    # Only now: these import private torch names, which an unsupported torch may lack.
    from . import lowerings, models, passes
    from ._compat import (
        batch_norm,
        captured_scalars,
        convolution,
        dynamo,
        export_inputs,
        export_messages,
        merged_sizes,
        retry,
        scripted_functions,
        stale_kernels,
        training,
    )
    from .ops import registration

    registry = Registry()
    try:
        dynamo.install(registry)
        captured_scalars.install(registry)
        scripted_functions.install(registry)
        retry.install(registry)
        convolution.install(registry)
        batch_norm.install(registry)
        training.install(registry)
        merged_sizes.install(registry)
        stale_kernels.install(registry)
        export_inputs.install(registry)
        export_messages.install(registry)
        registration.install(registry)
        models.install(registry)
        passes.install(registry, settings)
        lowerings.install(registry, settings)
    except BaseException:
        registry.undo()
        raise
    return registry
