"""On a CPU, ``x[indices] = values`` with a repeated index keeps any of its values, and another on the next call.

Eager assigns up to 3,000 elements in order, so the last one stays. Inductor shares even a few among its threads if
their number depends on data. SSD's matcher has such an assignment whenever two objects have the same best anchor.
"""

import math
from typing import Any

import sympy

from .._compat import loops
from .fix import Registry, fix

_MOST_IN_ORDER = 3000
_MARK = "detops_in_order"


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(loops.CppKernelProxy, "codegen_functions", _marking_assignments)
    registry.wrap(loops.cpp.CppKernel, "decide_parallel_depth", _on_one_thread)
    registry.wrap(loops.cpp.OuterLoopFusedKernel, "decide_parallel_depth", _on_one_thread)


def _marking_assignments(stock: Any, proxy: Any, functions: Any, ranges: Any) -> None:
    for body, (sizes, _) in zip(loops.bodies_of(functions), ranges, strict=True):
        if loops.assigns_by_index(body) and _may_be_few(sympy.sympify(math.prod(sizes))):
            setattr(proxy, _MARK, True)
    stock(proxy, functions, ranges)


def _may_be_few(elements: sympy.Expr) -> bool:
    counts = dict.fromkeys(filter(loops.is_unbacked, elements.free_symbols), 1)
    return loops.typical_size(elements.subs(counts)) <= _MOST_IN_ORDER


def _on_one_thread(stock: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    depth = stock(kernel, *args, **kwargs)
    parts = [kernel, *(nest.get_kernel() for nest in getattr(kernel, "inner", ()))]
    return type(depth)(0, depth.start_depth) if any(hasattr(part, _MARK) for part in parts) else depth
