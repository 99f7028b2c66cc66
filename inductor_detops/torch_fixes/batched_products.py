"""Inductor cannot lower a batched matrix product on a CPU over an unbacked number of cells, as attention on a map has.

It compares sizes and strides to choose its operands' layouts. Where they cannot say, ATen takes them as they are.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .._compat.inductor import lowering
from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(lowering.lowerings, torch.ops.aten.bmm.default, _or_in_aten)


def _or_in_aten(stock: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(*args, **kwargs)
    except GuardOnDataDependentSymNode:
        return lowering.fallback_handler(torch.ops.aten.bmm.default, add_to_fallback_set=False)(*args, **kwargs)
