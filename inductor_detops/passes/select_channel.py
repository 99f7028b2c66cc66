"""Computes only the channel that is read of a 1×1 convolution: a mask head's, for each detection's own class.

``convolution(x, weight)[arange(n), labels]`` becomes the sum of ``x`` times ``weight[labels]``.
"""

import torch
from torch.fx import GraphModule, Node

from .._compat.shapes import is_known
from .._core.precision import compute_dtype
from .._core.settings import Settings
from .nodes import CAST, add_call, replace, value_of
from .pin_strides import pin_strides

aten = torch.ops.aten
_POINTWISE = (aten.sigmoid.default, CAST)


def select_channel(module: GraphModule, settings: Settings) -> None:
    for node in module.graph.find_nodes(op="call_function", target=aten.index.Tensor):
        source, indices = node.args
        between = []
        while source.target in _POINTWISE and len(source.users) == 1:
            between.append(source)
            source = source.args[0]
        if _is_pointwise_layer(source) and len(indices) == 2 and _picks_one_channel_a_row(source, *indices):
            pin_strides(module)
            with module.graph.inserting_before(node):
                result = _one_channel(node, source, indices[1])
                for step in reversed(between):
                    result = add_call(step, step.target, result, *step.args[1:])
            replace(result, node, *between, source)


def _is_pointwise_layer(node: Node) -> bool:
    if node.target is not aten.convolution.default or len(node.users) != 1 or not value_of(node).is_cpu:
        return False
    _, weight, _, stride, padding, _, transposed, _, groups = node.args
    is_plain = stride == [1, 1] and padding == [0, 0] and not transposed and groups == 1
    is_one_pixel = all(is_known(n == 1) for n in value_of(weight).shape[2:])
    return bool(is_plain) and is_one_pixel and value_of(node).is_floating_point()


def _picks_one_channel_a_row(layer: Node, rows: Node | None, channels: Node | None) -> bool:
    if rows is None or channels is None or rows.target is not torch.ops.prims.iota.default:
        return False
    indices, count = (value_of(rows), value_of(channels)), value_of(layer).shape[0]
    return (rows.kwargs["start"], rows.kwargs["step"]) == (0, 1) and all(
        index.dtype in (torch.int32, torch.int64) and index.dim() == 1 and is_known(index.shape[0] == count)
        for index in indices
    )


def _one_channel(like: Node, layer: Node, channels: Node) -> Node:
    input, weight, bias = layer.args[:3]
    dtype = value_of(layer).dtype

    def wide(node: object) -> Node:
        return add_call(like, CAST, node, compute_dtype(value_of(layer)))

    products = add_call(like, aten.mul.Tensor, wide(input), wide(add_call(like, aten.index.Tensor, weight, [channels])))
    total = add_call(like, aten.sum.dim_IntList, products, [1])
    if bias:
        picked = add_call(like, aten.index.Tensor, add_call(like, aten.reshape.default, bias, [-1, 1, 1]), [channels])
        total = add_call(like, aten.add.Tensor, total, wide(picked))
    return add_call(like, CAST, total, dtype)
