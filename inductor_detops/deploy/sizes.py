"""Short names for the sizes inside a program, so that it loads quickly.

``torch.export.load`` has SymPy parse and simplify each size and stride of every tensor anew, which for an expression
such as ``Min(100, u7)`` takes far longer than for a symbol. Those figures only describe the graph: no op reads
them, and whatever compiles the program traces it again from its inputs.
"""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from .._compat.pytree import tree_leaves, tree_map_only
from .._compat.shapes import alias_of, expression, on_fakes


def shorten_sizes(program: ExportedProgram) -> None:
    """Gives each compound size one symbol, with its range. Inputs, results and what binds a symbol stay as they are."""
    aliases: dict[sympy.Expr, torch.SymInt] = {}

    def short(size: Any) -> Any:
        if (spelled := expression(size)).is_Atom:
            return size
        if spelled not in aliases:
            aliases[spelled], bounds = alias_of(size)
            program.range_constraints[expression(aliases[spelled])] = bounds
        return aliases[spelled]

    def described(value: Any) -> torch.Tensor:
        if all(expression(size).is_Atom for size in _sizes(value)):
            return value
        with on_fakes(value.fake_mode):
            shape, strides = [*map(short, value.shape)], [*map(short, value.stride())]
            return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    outer = {*program.graph.find_nodes(op="placeholder"), *program.graph.output_node().all_input_nodes}
    for node in _nodes(program):
        if node not in outer and "val" in node.meta and not node.meta.get("unbacked_bindings"):
            node.meta["val"] = tree_map_only(torch.Tensor, described, node.meta["val"])

    # Loading warns of each range whose symbol does not occur, and tracing a loop leaves such symbols behind.
    values = (value for node in _nodes(program) for value in tree_leaves(node.meta.get("val")))
    sizes = {size.node.expr for value in values for size in _sizes(value) if hasattr(size, "node")}
    used = set().union(*(size.free_symbols for size in sizes))
    for symbol in [symbol for symbol in program.range_constraints if not symbol.free_symbols <= used]:
        del program.range_constraints[symbol]


def _nodes(program: ExportedProgram) -> Iterator[Node]:
    return (
        node for part in program.graph_module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes
    )


def _sizes(value: Any) -> list[Any]:
    return [*value.shape, *value.stride(), value.storage_offset()] if isinstance(value, torch.Tensor) else [value]
