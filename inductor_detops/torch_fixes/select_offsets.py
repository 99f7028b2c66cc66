"""Two selections in a row at data-dependent positions give generated code that fails with a ``NameError``.

Inductor's node for the second offset says that it reads its index alone, so the first offset is dropped as unused.
"""

import inspect
from typing import Any

from .._compat.inductor import ir
from .fix import Registry, fix

_NODE = ir.DynamicSelectStorageOffset


@fix(probe=lambda: "base_offset" not in inspect.getsource(_NODE.get_free_symbol_uses))
def apply(registry: Registry) -> None:
    registry.wrap(_NODE, "get_free_symbol_uses", _with_the_base)


def _with_the_base(stock: Any, node: Any, unbacked_only: bool = False) -> Any:
    base = ir.get_free_symbols([node.base_offset, node.base_dim_stride, node.size], unbacked_only)
    return stock(node, unbacked_only) | base
