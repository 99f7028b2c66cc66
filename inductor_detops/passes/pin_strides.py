"""Keeps the strides of the values whose readers depend on them, before a pass changes the layouts upstream."""

import torch
from torch.fx import GraphModule, Node

from .._compat.inductor import force_stride_order, is_higher_order, returns_to_a_subgraph_caller
from .nodes import add_call

aten = torch.ops.aten
READ_BY_STRIDE = (
    aten.as_strided.default,
    aten.as_strided_scatter.default,
    aten.resize.default,
    aten.resize_as.default,
    aten.view.dtype,
    aten.view_as_complex.default,
)


def pin_strides(module: GraphModule) -> None:
    graph = module.graph
    for reader in list(graph.nodes):
        if reader.target in READ_BY_STRIDE or is_higher_order(reader) or returns_to_a_subgraph_caller(reader):
            for node in filter(_may_change_layout, reader.all_input_nodes):
                with graph.inserting_before(reader):
                    reader.replace_input_with(node, add_call(node, force_stride_order, node, node.meta["val"].stride()))


def _may_change_layout(node: Node) -> bool:
    value = node.meta.get("val")
    is_computed = node.op == "call_function" and node.target is not force_stride_order
    return is_computed and isinstance(value, torch.Tensor) and value.dim() > 1
