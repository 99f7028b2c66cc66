"""Hands CPU convolutions to our kernel, each with the ops around it that the kernel can do on its way.

The others get oneDNN's fusions. In a backward graph the gradients of dense convolutions go to our kernels too.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._core.settings import Settings
from ..passes.nodes import add_call, erase_if_unused, replace, value_of
from ..passes.pin_strides import pin_strides
from .activations import Activation, find_activations
from .choice import has_kernel, is_onednns, is_ours, is_plain, is_spreading
from .epilogue import find_epilogue, take_later_activation
from .norms import terms_by_filter
from .onednn import fuse_for_onednn
from .ops import Layer, fused_convolution, weight_gradient
from .sources import before_upsampling, read_originals

aten = torch.ops.aten


def fuse_convolution(module: GraphModule, settings: Settings) -> None:
    graph = module.graph
    layers = graph.find_nodes(op="call_function", target=aten.convolution.default)
    backward = graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
    forward = [node for node in layers if is_ours(settings, node) or is_spreading(settings, node)]
    others = [node for node in layers if node not in forward and is_onednns(settings, node)]
    backward = [node for node in backward if has_kernel(value_of(node.args[0]), settings)]
    if not (forward or others or backward):
        return
    pin_strides(module)
    activations, readers = find_activations(graph), set(forward)
    for node in forward:
        _replace(node, _as_layer(node, *node.args), node.args[2], activations, readers)
    for node in others:
        fuse_for_onednn(node, activations)
    for node in backward:
        _split_gradients(node, *node.args)


def _as_layer(
    node: Node, input: Any, weight: Any, _: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Layer:
    dtype, transposed = value_of(node).dtype, rest[0]
    if not transposed:
        return Layer([input], [0], weight, False, stride, [*padding, *padding], dilation, dtype, dtype)
    with node.graph.inserting_before(node):
        by_place = add_call(node, aten.permute.default, weight, [2, 3, 1, 0])
        weight = add_call(node, aten.reshape.default, by_place, [-1, value_of(weight).shape[0], 1, 1])
    return Layer([input], [0], weight, False, [1, 1], [0] * 4, dilation, dtype, dtype, spread=stride)


def _split_gradients(
    node: Node, grad: Any, input: Any, weight: Any, _: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> None:
    """With stride 1, the gradient of the input is itself a convolution. Otherwise that one stays with oneDNN."""
    transposed, _, groups, wanted = rest
    if not is_plain(input, weight, stride, padding, dilation, transposed) or groups != 1 or list(dilation) != [1, 1]:
        return
    window, dtype = list(value_of(weight).shape[2:]), value_of(grad).dtype
    full = [size - 1 - pad for size, pad in zip(window, padding, strict=True)]
    for pick in list(node.users):
        if pick.args[1] == 0:
            if list(stride) == [1, 1] and min(full) >= 0:
                _replace(
                    pick, Layer([grad], [0], weight, True, stride, full * 2, dilation, dtype, dtype), None, {}, set()
                )
            continue
        with node.graph.inserting_before(pick):
            if pick.args[1] == 1:
                replace(add_call(pick, weight_gradient, grad, input, window, stride, padding), pick)
            else:
                replace(add_call(pick, aten.sum.dim_IntList, grad, [0, 2, 3]), pick)
    node.update_arg(len(node.args) - 1, [wanted[0], False, False])
    node.meta["val"] = (node.meta["val"][0], None, None)
    erase_if_unused(node)


def _replace(node: Node, layer: Layer, bias: Any, activations: dict[Node, Activation], readers: set[Node]) -> None:
    found = find_epilogue(node, bias, activations, takes_residual=layer.spread == [1, 1])
    take_later_activation(found, activations)
    layer.dtype, layer.adds_late = value_of(found.last).dtype, found.adds_late
    if found.activation:
        layer.activation, layer.parameters = int(found.activation.kind), found.activation.parameters
    if found.residual:
        layer.residual, layer.residual_zoom = before_upsampling(found.residual)
    with node.graph.inserting_before(found.last):
        read_originals(layer, readers)
        layer.by_filter, layer.epsilon = terms_by_filter(node, found.steps, value_of(node).shape[1])
        fused = add_call(node, fused_convolution, *vars(layer).values())
    readers.add(fused)
    found.last.replace_all_uses_with(fused)
    erase_if_unused(found.last, *[found.activation.result] if found.activation else [])
