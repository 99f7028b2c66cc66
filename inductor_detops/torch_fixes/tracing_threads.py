"""A compiled function raises if it is called while another thread compiles.

It takes that thread's FX tracing for its own, since one flag serves the whole process.
"""

import traceback
from typing import Any

from torch._dynamo import eval_frame
from torch.fx import _symbolic_trace

from .fix import Registry, fix

_is_any_thread_tracing = _symbolic_trace.is_fx_symbolic_tracing


@fix(probe=lambda: hasattr(_symbolic_trace, "_is_fx_tracing_flag"))
def apply(registry: Registry) -> None:
    registry.wrap(eval_frame.OptimizeContext, "__call__", _asking_its_own_thread)


def _asking_its_own_thread(stock: Any, *args: Any) -> Any:
    """The wrapper that this makes keeps the function that it finds now."""
    changes = Registry()
    changes.set(_symbolic_trace, "is_fx_symbolic_tracing", _is_this_thread_tracing)
    try:
        return stock(*args)
    finally:
        changes.undo()


def _is_this_thread_tracing() -> bool:
    trace = _symbolic_trace.Tracer.trace.__code__
    return _is_any_thread_tracing() and any(frame.f_code is trace for frame, _ in traceback.walk_stack(None))
