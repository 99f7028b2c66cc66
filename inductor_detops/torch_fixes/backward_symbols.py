"""The partitioner hands a backward graph only those unbacked symbols that came from ``item()``.

If a saved tensor has ``u0 + u1`` rows, as the RoIs of two images do, the backward graph cannot recover either symbol
and fails to compile.
"""

from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .fix import Registry, fix


@fix(since="2.12")
def apply(registry: Registry) -> None:
    registry.wrap(partitioners, "find_symbol_binding_fx_nodes", _with_tensor_sizes)


def _with_tensor_sizes(stock: Any, graph: torch.fx.Graph) -> dict[Any, torch.fx.Node]:
    bindings = stock(graph)
    for node in list(graph.nodes):
        sizes = getattr(node.meta.get("val"), "shape", ()) if node.op == "call_function" else ()
        for dim, size in enumerate(sizes):
            if has_free_unbacked_symbols(size) and (symbol := size.node.expr).is_Symbol and symbol not in bindings:
                with graph.inserting_after(node):
                    bindings[symbol] = graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
                bindings[symbol].meta["val"] = size
    return bindings
