"""Taking a detector out of Python: exported programs, portable graphs, and tables for other back ends.

Each name is loaded on first use, since each needs other libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .devices import register_decompositions
    from .onnx import onnx_translation_table
    from .portable import decomposition_table

__all__ = ["decomposition_table", "onnx_translation_table", "register_decompositions"]

_HOMES = {
    "decomposition_table": "portable",
    "onnx_translation_table": "onnx",
    "register_decompositions": "devices",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
