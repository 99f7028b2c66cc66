"""Every change that the package makes to torch and torchvision is a ``Change``, made through a ``Registry``."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from . import scope

_MISSING: Any = object()


class Registry:
    """Makes changes so that they can be undone. An ``owner`` is an object with attributes, or a dict."""

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._undone = False

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo.callback(step)

    def set(self, owner: Any, name: Any, value: Any) -> None:
        is_table = isinstance(owner, dict)
        write = owner.__setitem__ if is_table else functools.partial(setattr, owner)

        def read() -> Any:
            if isinstance(owner, type):  # A static method must be put back as one.
                return inspect.getattr_static(owner, name)
            return owner.get(name, _MISSING) if is_table else getattr(owner, name)

        def restore() -> None:
            if read() is value:  # What someone has put there since is theirs, and stays.
                owner.pop(name) if before is _MISSING else write(name, before)

        before = read()
        write(name, value)
        self.on_undo(restore)

    def scoped(self, stock: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
        """A function that is ``hook(stock, ...)`` inside the package's scope, and ``stock(...)`` everywhere else."""

        @functools.wraps(stock)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(stock, *args, **kwargs) if scope.is_active() and not self._undone else stock(*args, **kwargs)

        return hooked

    def wrap(self, owner: Any, name: Any, hook: Callable[..., Any]) -> None:
        self.set(owner, name, self.scoped(owner[name] if isinstance(owner, dict) else getattr(owner, name), hook))

    def wrap_traced(self, op: Any, key: Any, hook: Callable[..., Any]) -> None:
        """Wraps an op's kernel for one dispatch key. Only tracing looks at ``py_kernels``, so eager is untouched."""
        self.on_undo(op._dispatch_cache.clear)
        self.set(op.py_kernels, key, self.scoped(op.py_kernels.get(key, functools.partial(op._op_dk, key)), hook))
        op._dispatch_cache.clear()

    def library(self, namespace: str) -> torch.library.Library:
        library = torch.library.Library(namespace, "FRAGMENT")
        self.on_undo(library._destroy)
        return library

    def undo(self) -> None:
        """Takes every change back, the last one first."""
        self._undone = True
        self._undo.close()


@dataclass(frozen=True)
class Change:
    """The docstring of ``apply`` describes it in docs/changes.md.

    A change that is ``scoped`` has no effect outside the package's scope. Only ``enable()`` makes the others.
    """

    apply: Callable[[Registry], None]
    scoped: bool = True

    def needed(self) -> bool:
        return True
