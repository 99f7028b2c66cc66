"""Inductor cannot hand a kernel some channels of a map whose height or width is unbacked.

It lays the whole map out in the order of its strides, and wants their values for that. Typical ones do as well.
"""

from typing import Any

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._compat.inductor import V, ir
from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(ir.FlexibleLayout, "as_same_order", _by_typical_strides)


def _by_typical_strides(stock: Any, layout: Any, strides: Any) -> Any:
    return stock(layout, V.graph.sizevars.optimization_hints(strides) if free_unbacked_symbols(strides) else strides)
