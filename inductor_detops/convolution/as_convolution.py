"""Writes other layers as the 1×1 convolutions that they are, so that they run on our kernel.

- A transposed convolution whose windows do not overlap has one filter for each place in the window.
- A linear layer has one pixel for each row. It is taken on pooled RoIs, and on enough rows in a model that has
  convolutions. The others stay with the BLAS, as do all where the user has asked Inductor to tune its products.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._compat.dispatcher import as_overload
from .._compat.inductor import arranges_products, is_training_graph
from .._compat.shapes import is_known
from .._core.settings import Settings
from ..passes.nodes import CAST, add_call, replace, value_of
from ..passes.pin_strides import pin_strides
from .choice import has_kernel

aten = torch.ops.aten
_POINTWISE = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
_KEEP_ROWS = (aten.reshape.default, aten.view.default, aten.relu.default, CAST)


def as_convolution(module: GraphModule, settings: Settings) -> None:
    graph = module.graph
    is_visual = bool(graph.find_nodes(op="call_function", target=aten.convolution.default)) and not arranges_products()
    # From the last layer back, so that each still finds the layers that lead it to the RoIs.
    for node in reversed(graph.nodes):
        is_taken = _is_linear(node) and (_is_on_rois(node) or (is_visual and is_known(value_of(node).shape[0] >= 64)))
        rewrite = _from_linear if is_taken else _from_transposed if _is_spreading(node) else None
        if rewrite and has_kernel(value_of(node), settings):
            pin_strides(module)
            with graph.inserting_before(node):
                view = rewrite(partial(add_call, node), *node.args)
                # Inductor cannot return a view with symbolic strides to a backward graph.
                replace(add_call(node, aten.clone.default, view) if is_training_graph() or not is_taken else view, node)


def _has_fixed_size(weight: Any) -> bool:
    return all(isinstance(n, int) and n > 0 for n in value_of(weight).shape)


def _is_spreading(node: Node) -> bool:
    if node.target is not aten.convolution.default:
        return False
    _, weight, _, stride, *options = node.args
    is_plain = options == [[0, 0], [1, 1], True, [0, 0], 1]
    return is_plain and _has_fixed_size(weight) and stride == list(value_of(weight).shape[2:])


def _from_transposed(call: Callable[..., Node], input: Node, weight: Node, bias: Node | None, *_: Any) -> Node:
    channels, filters, down, across = value_of(weight).shape
    weight = call(aten.reshape.default, call(aten.permute.default, weight, [2, 3, 1, 0]), [-1, channels, 1, 1])
    bias = bias and call(aten.repeat.default, bias, [down * across])
    places = call(aten.convolution.default, input, weight, bias, *_POINTWISE)
    images, height, width = (_size(call, input, dim) for dim in (0, 2, 3))
    places = call(aten.reshape.default, places, [images, down, across, filters, height, width])
    rows = call(aten.permute.default, places, [0, 4, 1, 5, 2, 3])
    size = [images, _size(call, input, 2, down), _size(call, input, 3, across), filters]
    return call(aten.permute.default, call(aten.reshape.default, rows, size), [0, 3, 1, 2])


def _size(call: Callable[..., Node], tensor: Node, dim: int, times: int = 1) -> Node | int:
    size = value_of(tensor).shape[dim]
    if isinstance(size, int):
        return size * times
    node = call(aten.sym_size.int, tensor, dim)
    return node if times == 1 else call(operator.mul, node, times)


def _is_linear(node: Any) -> bool:
    if node.target is not aten.addmm.default or node.kwargs or not _has_fixed_size(node.args[2]):
        return False
    bias, filters = value_of(node.args[0]), value_of(node.args[2]).shape[1]
    return bias.dim() == 1 and is_known(bias.shape[0] == filters)


def _is_on_rois(node: Any) -> bool:
    while node.target in (*_KEEP_ROWS, aten.addmm.default):
        node = node.args[node.target is aten.addmm.default]
    op = as_overload(node.target)
    return op is not None and op.name() in ("torchvision::roi_align", "detops::multiscale_roi_align")


def _from_linear(call: Callable[..., Node], bias: Node, rows: Node, weight: Node) -> Node:
    def as_pixels(matrix: Node) -> Node:
        return call(aten.unsqueeze.default, call(aten.unsqueeze.default, matrix, 2), 3)

    filters = as_pixels(call(aten.permute.default, weight, [1, 0]))
    return call(aten.squeeze.dims, call(aten.convolution.default, as_pixels(rows), filters, bias, *_POINTWISE), [2, 3])
