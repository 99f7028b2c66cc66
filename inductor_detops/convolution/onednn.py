"""The layers that oneDNN is faster at get its own fusions, which stock Inductor uses only on frozen weights.

The graph folds the norm into the weight on each call, in the pass that autocast spends on rounding it anyway.
A residual stays with Inductor: in bf16, PyTorch's op for that fails on an empty batch and on some layouts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ..passes.nodes import CAST, add_call, erase_if_unused, value_of
from .activations import Activation, Kind
from .epilogue import find_epilogue
from .norms import MUL, as_gain_and_shift
from .sources import wide_weight

aten = torch.ops.aten
# Those that keep a NaN, with oneDNN's name and algorithm. Its ReLU, for one, would turn a NaN into zero.
_ACTIVATIONS = {
    Kind.none: ("none", ""),
    Kind.leaky_relu: ("leaky_relu", ""),
    Kind.hardswish: ("hardswish", ""),
    Kind.silu: ("swish", ""),
    Kind.gelu: ("gelu", "none"),
    Kind.gelu_tanh: ("gelu", "tanh"),
}


def fuse_for_onednn(node: Any, activations: dict[Node, Activation]) -> None:
    input, weight, bias, stride, padding, dilation, _, _, groups = node.args
    found, dtype = find_epilogue(node, bias, activations, takes_residual=False), value_of(node).dtype
    activation = found.activation or Activation(Kind.none, [], node)
    slope = activation.parameters[:1] if activation.kind is Kind.leaky_relu else []
    # It writes the dtype that it reads. Wherever a pass of Inductor's over the result remains, that does the rest too.
    if found.last is node or value_of(found.last).dtype != dtype or activation.kind not in _ACTIVATIONS or slope == [0]:
        return
    call, (name, algorithm) = partial(add_call, node), _ACTIVATIONS[activation.kind]
    with node.graph.inserting_before(found.last):
        gain, shift = as_gain_and_shift(node, found.steps, value_of(node).shape[1])
        if shift and not value_of(shift).is_contiguous():  # It reads a bias as if it were dense.
            return erase_if_unused(*filter(None, (shift, gain)))
        if gain:
            weight = _scaled(call, wide_weight(weight) or weight, gain, dtype)
        layer = input, weight, shift, padding, stride, dilation, groups
        fused = call(torch.ops.mkldnn._convolution_pointwise.default, *layer, name, slope, algorithm)
    found.last.replace_all_uses_with(fused)
    erase_if_unused(found.last)


def _cast(call: Callable[..., Node], node: Node, dtype: torch.dtype) -> Node:
    return node if value_of(node).dtype == dtype else call(CAST, node, dtype)


def _scaled(call: Callable[..., Node], weight: Any, gain: Node, dtype: torch.dtype) -> Node:
    product = call(MUL, _cast(call, weight, torch.float32), call(aten.reshape.default, gain, [-1, 1, 1, 1]))
    return _cast(call, product, dtype)
