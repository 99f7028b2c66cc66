"""Inductor asserts on the number in a 0-d input under a name that its code never binds, and raises a ``NameError``.

Dynamo has a symbol of its own for ``.item()`` of such an input. Later stages read the number under a new one. The fix
drops each condition that they have stated again, which on torch 2.11 a ``torch._check`` of the user's is not.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from .._compat.inductor import GraphLowering
from .._compat.tracer import CallMethodItemSource
from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(GraphLowering, "run", _without_unbound_items)


def _without_unbound_items(stock: Any, graph: Any, *inputs: Any) -> Any:
    sources = graph.sizevars.shape_env.var_to_sources
    if items := {symbol for symbol, found in sources.items() if found and isinstance(found[0], CallMethodItemSource)}:
        items -= set(free_symbols(inputs))
        stated = {each.expr for conditions in graph.ras_by_symbol.values() for each in conditions}
        reads = graph.module.graph.find_nodes(op="call_function", target=torch.ops.aten._local_scalar_dense.default)
        names = free_symbols([read.meta["val"] for read in reads if read.args[0].op == "placeholder"])
        repeated = {
            condition
            for condition in stated
            for item in condition.free_symbols & items
            if any(condition.xreplace({item: name}) in stated for name in names)
        }
        for symbol, conditions in graph.ras_by_symbol.items():
            graph.ras_by_symbol[symbol] = [each for each in conditions if each.expr not in repeated]
    return stock(graph, *inputs)
