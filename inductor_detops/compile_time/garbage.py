"""A compiler makes millions of objects that stay, and Python's collector would walk them all again and again."""

import gc
from typing import Any

from .._compat.dynamo import convert_frame
from .._compat.inductor import compile_fx
from .._core.registry import Registry

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def rare_collections(registry: Registry) -> None:
    """Python's cycle collector runs less often while a frame or a backward graph is compiled."""
    registry.wrap(convert_frame, "_compile", _collecting_rarely)
    registry.wrap(compile_fx, "fx_codegen_and_compile", _collecting_rarely)


def _collecting_rarely(stock: Any, *args: Any, **kwargs: Any) -> Any:
    first, *rest = gc.get_threshold()
    if not 0 < first < _ALLOCATIONS_BETWEEN_COLLECTIONS:
        return stock(*args, **kwargs)
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, *rest)
    try:
        return stock(*args, **kwargs)
    finally:
        if gc.get_threshold()[0] == _ALLOCATIONS_BETWEEN_COLLECTIONS:
            gc.set_threshold(first)
