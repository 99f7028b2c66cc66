"""The first run of a graph fails if an op is handed a subclass of ``Tensor`` that has no ``__torch_dispatch__``.

That run is watched for custom ops that alias their inputs, by a mode that leaves every subclass to its own handler.
"""

import inspect
from typing import Any

from torch._functorch._aot_autograd import runtime_wrappers

from .fix import Registry, fix

_FirstRun: Any = runtime_wrappers._FirstInvocationContext
_Watcher: Any = runtime_wrappers._AnalyzeCustomOpInputOutputMode


@fix(probe=lambda: "HANDLED_TYPES" in inspect.getsource(_Watcher))
def apply(registry: Registry) -> None:
    registry.wrap(_FirstRun, "__init__", _make_lenient)


def _make_lenient(stock: Any, first_run: Any) -> None:
    """This is called while the graph is compiled. By the time that it runs, the package's scope has ended."""
    stock(first_run)
    first_run.__class__ = _LenientFirstRun


class _LenientFirstRun(_FirstRun):
    def __call__(self) -> Any:
        return _LenientWatcher() if isinstance(context := super().__call__(), _Watcher) else context


class _LenientWatcher(_Watcher):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **kwargs or {}) if result is NotImplemented and not types else result
