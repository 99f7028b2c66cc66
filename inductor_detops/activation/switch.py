"""Switching the package on and off, for the process or for one thread."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from typing import Any

from .._core.settings import Settings
from . import environment

_lock = threading.RLock()
_active: Settings | None = None


def checked_import(name: str, *, compiles: bool = True) -> Any:
    """The modules beside this one import private names, which an unsupported torch may lack."""
    environment.check_torch()
    environment.check_torchvision()
    if compiles:
        environment.check_compiler()
    return import_module(f".{name}", __package__)


@contextmanager
def in_this_thread() -> Iterator[None]:
    """Has the package act on what this thread exports. Unlike ``enable()``, it discards nothing that is compiled."""
    changes = checked_import("changes", compiles=False)
    with changes.hold_hooks(), changes.scope.entered(_active or Settings()):
        yield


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
    """Whether :func:`enable` is in effect."""
    return _active is not None


def active_settings() -> Settings | None:
    return _active


def _switch_to(settings: Settings | None) -> None:
    global _active
    with _lock:
        if settings != _active:
            changes = checked_import("changes") if settings else import_module(".changes", __package__)
            _active = None  # Which stands if a change cannot be made.
            changes.set_for_the_process(settings)
            _active = settings
