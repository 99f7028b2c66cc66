"""Vector code for a loop over some boxes takes far longer to generate and to build than it can ever save.

Inductor writes a gather as an unrolled scalar loop for each load, and a loop of unknown length a second time for its
tail. In RetinaNet that made one kernel of 4,500 lines out of decoding 5,000 boxes.
"""

import math
from typing import Any

import sympy

from .._compat import loops
from .._compat.inductor import config
from .._core.registry import Registry

_MOST_ELEMENTS, _WIDEST_ROW = 32768, 8


def scalar_loops(registry: Registry) -> None:
    """Inductor does not vectorise a short loop over numbers or boxes if it gathers, or if its length is a count."""
    registry.wrap(loops.CppKernelProxy, "codegen_functions", _without_vectors)


def _without_vectors(stock: Any, proxy: Any, functions: Any, ranges: Any) -> None:
    instructions = proxy.picked_vec_isa
    if config.cpp.enable_tiling_heuristics and _is_short(functions, ranges):
        proxy.picked_vec_isa = loops.NO_VECTORS
    try:
        stock(proxy, functions, ranges)
    finally:
        proxy.picked_vec_isa = instructions


def _is_short(functions: Any, ranges: Any) -> bool:
    if any(reduced for _, reduced in ranges):  # A sum in vectors also rounds less.
        return False
    sizes = [sympy.sympify(size) for size in ranges[0][0]]
    symbols = {symbol for size in sizes for symbol in size.free_symbols}
    has_wide_rows = len(sizes) > 1 and not (sizes[-1].is_number and sizes[-1] <= _WIDEST_ROW)
    if has_wide_rows or not all(map(loops.is_unbacked, symbols)):  # An input's size can be far above its example's.
        return False
    if any(body.indirect_vars for body in loops.bodies_of(functions)):
        return math.prod(map(loops.typical_size, sizes)) <= _MOST_ELEMENTS
    return bool(symbols) and bool(loops.largest_size(math.prod(sizes)) <= _MOST_ELEMENTS)
