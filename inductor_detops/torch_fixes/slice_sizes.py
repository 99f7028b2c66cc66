"""With CUDA graphs on, ``keep[:k]`` of a data-dependent number of rows fails with an ``UnboundLocalError``.

Inductor's node for the slice's size says that it reads the two ends alone, so it is moved in front of the count.
"""

import inspect
from typing import Any

from .._compat.inductor import ir
from .fix import Registry, fix

_NODE = ir.DynamicSliceSize


@fix(probe=lambda: "self.size" not in inspect.getsource(_NODE.get_free_symbol_uses))
def apply(registry: Registry) -> None:
    registry.wrap(_NODE, "get_free_symbol_uses", _with_the_size)


def _with_the_size(stock: Any, node: Any, unbacked_only: bool = False) -> Any:
    return stock(node, unbacked_only) | ir.get_free_symbols([node.size, node.step], unbacked_only)
