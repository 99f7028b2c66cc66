"""Writes linear layers as 1×1 convolutions with one pixel for each row, so that they run on our kernel.

A layer is taken on pooled RoIs, and on enough rows in a model that has convolutions. The others stay with the BLAS, as
do all where the user has asked Inductor to tune its products.
"""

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
from .choice import has_fixed_size, has_kernel

aten = torch.ops.aten
_POINTWISE = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
_KEEP_ROWS = (aten.reshape.default, aten.view.default, aten.relu.default, CAST)


def as_convolution(module: GraphModule, settings: Settings) -> None:
    graph = module.graph
    is_visual = bool(graph.find_nodes(op="call_function", target=aten.convolution.default)) and not arranges_products()
    # From the last layer back, so that each still finds the layers that lead it to the RoIs.
    for node in reversed(graph.nodes):
        is_taken = _is_linear(node) and (_is_on_rois(node) or (is_visual and is_known(value_of(node).shape[0] >= 64)))
        if is_taken and has_kernel(value_of(node), settings):
            pin_strides(module)
            with graph.inserting_before(node):
                view = _from_linear(node)
                # Inductor cannot return a view with symbolic strides to a backward graph.
                replace(add_call(node, aten.clone.default, view) if is_training_graph() else view, node)


def _is_linear(node: Any) -> bool:
    if node.target is not aten.addmm.default or node.kwargs or not has_fixed_size(node.args[2]):
        return False
    bias, filters = value_of(node.args[0]), value_of(node.args[2]).shape[1]
    return bias.dim() == 1 and is_known(bias.shape[0] == filters)


def _is_on_rois(node: Any) -> bool:
    while node.target in (*_KEEP_ROWS, aten.addmm.default):
        node = node.args[node.target is aten.addmm.default]
    op = as_overload(node.target)
    return op is not None and op.name() in ("torchvision::roi_align", "detops::multiscale_roi_align")


def _from_linear(node: Any) -> Node:
    call, (bias, rows, weight) = partial(add_call, node), node.args

    def as_pixels(matrix: Node) -> Node:
        return call(aten.unsqueeze.default, call(aten.unsqueeze.default, matrix, 2), 3)

    filters = as_pixels(call(aten.permute.default, weight, [1, 0]))
    return call(aten.squeeze.dims, call(aten.convolution.default, as_pixels(rows), filters, bias, *_POINTWISE), [2, 3])
