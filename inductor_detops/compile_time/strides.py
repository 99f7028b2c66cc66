"""To find how far an index moves with a loop's variable, Inductor hands the whole index to ``sympy.simplify``, thrice.

With symbolic sizes that is half of the time that generating code takes. Most terms do not hold the variable, and most
that do are multiples of it.
"""

from typing import Any

import sympy

from .._compat.loops import cpp
from .._core.registry import Registry


def quick_strides(registry: Registry) -> None:
    """Inductor reads a stride off an index's linear terms, and simplifies only the others that hold the variable."""
    registry.wrap(cpp, "stride_at_vec_range", _stride)


def _stride(stock: Any, index: sympy.Expr, variable: sympy.Symbol, *lanes: Any) -> sympy.Expr:
    if not isinstance(index, sympy.Expr):  # A comparison.
        return stock(index, variable, *lanes)
    moving = [term for term in sympy.Add.make_args(index) if term.has(variable)]
    factors = [term.as_independent(variable, as_Add=False) for term in moving]
    if all(rest == variable for _, rest in factors):
        return sympy.Add(*(factor for factor, _ in factors))
    return stock(sympy.Add(*moving), variable, *lanes)
