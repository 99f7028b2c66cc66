"""The views that must stay views. A twin is cut to size by a copy, which shares no memory."""

import operator
from collections import Counter
from typing import Any

from torch.fx import Graph, Node

from ..passes.pin_strides import READ_BY_STRIDE


def _is_view(node: Any) -> bool:
    is_part = node.target is operator.getitem and _is_view(node.args[0])
    return is_part or getattr(node.target, "is_view", False)


def _chain(node: Any) -> list[Node]:
    """The node, what it is a view of, and so on to the tensor that owns the memory."""
    return [node, *_chain(node.args[0])] if _is_view(node) else [node]


def visible_views(graph: Graph) -> set[Node]:
    """Those behind a result that shares memory with an input or another result, or behind a reader of strides."""
    results = [_chain(node) for node in graph.output_node().all_input_nodes]
    owners = Counter(chain[-1] for chain in results)
    shared = [chain for chain in results if chain[-1].op != "call_function" or owners[chain[-1]] > 1]
    strided = [_chain(node.args[0]) for node in graph.nodes if node.target in READ_BY_STRIDE]
    return {view for chain in (*shared, *strided) for view in chain[:-1]}
