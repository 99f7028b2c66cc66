"""Taking a detector out of Python: exported programs, portable graphs, and tables for other back ends.

Each name is loaded on first use, since each needs other libraries.
"""

from typing import TYPE_CHECKING

from .._core.lazy import lazy_names

if TYPE_CHECKING:
    from .devices import register_decompositions
    from .onnx import onnx_translation_table
    from .portable import decomposition_table

__all__ = ["decomposition_table", "onnx_translation_table", "register_decompositions"]

_HOMES = {"decomposition_table": "portable", "onnx_translation_table": "onnx", "register_decompositions": "devices"}
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
