"""Taking a detector out of Python: exported programs, portable graphs, int8, and tables for other back ends.

Each name is loaded on first use, since each needs other libraries.
"""

from typing import TYPE_CHECKING

from .._core.lazy import lazy_names

if TYPE_CHECKING:
    from .devices import register_decompositions
    from .int8.quantizing import quantize
    from .onnx import onnx_translation_table
    from .portable import decomposition_table

__all__ = ["decomposition_table", "onnx_translation_table", "quantize", "register_decompositions"]

_HOMES = {
    "decomposition_table": "portable",
    "onnx_translation_table": "onnx",
    "quantize": "int8.quantizing",
    "register_decompositions": "devices",
}
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
