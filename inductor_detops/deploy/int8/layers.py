"""Writes each layer that can run in int8 as one convolution, whose weight and bias hold the norm behind it.

- A linear layer has one pixel for each row. Behind a flattened RoI its window is the RoI, so no layout changes.
- A transposed convolution whose windows do not overlap has one filter for each place in the window.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._compat.shapes import is_known
from ...ops.int8 import DEEPEST_WINDOW
from ...passes.nodes import arguments_of, only_user, replace, same_shape, value_of
from .graphs import add_call, add_constant, constant_nodes, evaluate, in_layout_of

aten = torch.ops.aten
_CONVOLUTION, _LINEAR, _TRANSPOSED = aten.conv2d.default, aten.linear.default, aten.conv_transpose2d.input
_OTHER_LAYERS = (aten.conv1d.default, aten.conv2d.padding, aten.conv3d.default, aten.convolution.default)
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_BY_CHANNEL = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
_SOFTMAX = (aten.softmax.int, aten._softmax.default)
_POINTWISE = ([1, 1], [0, 0], [1, 1])


def _modules_of(node: Node) -> list[str]:
    """The names of the modules that it was traced in, the innermost last."""
    return [name.partition("@")[0] for name, _ in node.meta.get("nn_module_stack", {}).values()]


def name_of(node: Node) -> str:
    return [node.name, *filter(None, _modules_of(node))][-1]


def is_within(node: Node, name: str) -> bool:
    return any(f"{each}.".startswith(f"{name}.") for each in _modules_of(node))


def layers_of(module: GraphModule) -> list[Node]:
    parts = (part for part in module.modules() if isinstance(part, GraphModule))
    kinds = (_CONVOLUTION, _LINEAR, _TRANSPOSED, *_OTHER_LAYERS)
    return [node for part in parts for node in part.graph.nodes if node.target in kinds]


def as_convolutions(module: GraphModule, keep_fp32: Sequence[str]) -> tuple[list[Node], dict[str, list[str]]]:
    """Returns the new convolutions, and for each obstacle the names of the layers that it keeps in fp32."""
    rewriter, done, left = _Rewriter(module), [], defaultdict(list)
    for node in layers_of(module):
        if any(is_within(node, name) for name in keep_fp32):
            continue
        if obstacle := rewriter.obstacle(node):
            left[obstacle].append(name_of(node))
        else:
            done.append(rewriter.rewrite(node))
    module.graph.eliminate_dead_code()
    module.recompile()
    return done, left


def _pair(values: list[int]) -> list[int]:
    return [values[0], values[-1]]


def _geometry(given: dict[str, Any], *names: str) -> list[list[int]]:
    return [_pair(given[name]) for name in names]


class _Rewriter:
    def __init__(self, module: GraphModule) -> None:
        self.graph, self.constants = module.graph, constant_nodes(module)
        self.weights: dict[Any, Node] = {}  # A head that runs on each level keeps one weight.

    def obstacle(self, node: Node) -> str | None:
        if node.graph is not self.graph:
            return "inside control flow or an autocast region"
        if node.target in _OTHER_LAYERS:
            return "not a 2-D convolution with padding in numbers"
        given = arguments_of(node)
        input, weight = value_of(given["input"]), value_of(given["weight"])
        if not self.constants.issuperset(filter(None, (given["weight"], given["bias"]))):
            return "its weight is computed from the input"
        if input.dtype != torch.float32:
            return f"its dtype is {input.dtype}"
        if input.dim() != weight.dim() or given["input"] in self.constants:
            return "its input is not a batch of maps or a matrix of features"
        if given["input"].target in _SOFTMAX:  # As in YOLO, where a byte's step would be a pixel or more.
            return "it decodes a distribution"
        if given.get("groups", 1) != 1:
            return "grouped or depthwise"
        if node.target is _TRANSPOSED:
            wanted = [list(weight.shape[2:]), [0, 0], [0, 0], [1, 1]]
            if _geometry(given, "stride", "padding", "output_padding", "dilation") != wanted:
                return "transposed, with a window other than its stride"
        if weight.numel() == 0 or (len(weight) if node.target is _TRANSPOSED else weight[0].numel()) > DEEPEST_WINDOW:
            return f"it sums no products, or over {DEEPEST_WINDOW:,}"
        return None

    def rewrite(self, node: Node) -> Node:
        given, call = arguments_of(node), partial(add_call, node)
        input, weight, geometry = given["input"], evaluate(given["weight"]), _POINTWISE
        weight = weight.transpose(0, 1) if node.target is _TRANSPOSED else weight
        chain, scale, bias = self._fold(node, evaluate(given["bias"]), len(weight))
        weight = (weight.movedim(0, -1) * scale).movedim(-1, 0)
        folded = chain[-1]
        if relu := only_user(folded, aten.relu.default):
            chain.append(relu)

        with self.graph.inserting_before(chain[-1]):
            if node.target is _CONVOLUTION:
                geometry = tuple(_geometry(given, "stride", "padding", "dilation"))  # type: ignore[assignment]
            elif node.target is _LINEAR:
                input = _before_flattening(input) or call(aten.unflatten.int, input, 1, [weight.shape[1], 1, 1])
                weight = weight.unflatten(1, value_of(input).shape[1:])
            else:
                places = [*weight.shape[2:], len(weight)]
                weight = weight.permute(2, 3, 0, 1).flatten(0, 2)[..., None, None]
                bias = bias.repeat(places[0] * places[1])
            key = given["weight"], node.target, folded is not node and folded, weight.shape
            if key not in self.weights:
                with self.graph.inserting_before(self.graph.find_nodes(op="get_attr")[0]):
                    self.weights[key] = add_constant(node, weight.contiguous())
            result = layer = call(_CONVOLUTION, input, self.weights[key], add_constant(node, bias), *geometry)
            if relu:
                result = call(aten.relu.default, result)
            if node.target is _TRANSPOSED:
                result = call(aten.permute.default, call(aten.unflatten.int, result, 1, places), [0, 4, 1, 5, 2, 3])
                result = call(aten.flatten.using_ints, call(aten.flatten.using_ints, result, 3, 4), 1, 2)
                result = call(aten.permute.default, result, [0, 3, 1, 2])
            if node.target is _LINEAR:
                result = call(aten.flatten.using_ints, result, 1)
            elif not same_shape(value_of(result).stride(), value_of(chain[-1]).stride()):
                result = in_layout_of(chain[-1], result)
        replace(result, *reversed(chain))
        return layer

    def _fold(self, node: Node, bias: Tensor | None, filters: int) -> tuple[list[Node], Tensor, Tensor]:
        """The layer and the steps by channel that follow it, and the scale and shift that do the same."""
        chain, scale, shift = [node], torch.ones(filters), torch.zeros(filters) if bias is None else bias
        while user := only_user(chain[-1], _BATCH_NORM, *_BY_CHANNEL):
            first, *rest = user.args
            if first is not chain[-1] or user.kwargs or not self.constants >= {*user.all_input_nodes[1:]}:
                break
            if user.target is _BATCH_NORM and (pick := only_user(user, operator.getitem)) and pick.args[1] == 0:
                factor, term, mean, variance, _, eps = evaluate(rest)
                factor = (1 if factor is None else factor) * (variance + eps).rsqrt()
                scale, shift = scale * factor, (shift - mean) * factor + (0 if term is None else term)
                chain += [user, pick]
            elif user.target in _BY_CHANNEL and rest[0] in self.constants and _is_by_channel(user, node, filters):
                operand = evaluate(rest[0]).flatten()
                scale = scale * operand if user.target is aten.mul.Tensor else scale
                shift = user.target(shift, operand)
                chain.append(user)
            else:
                break
        return chain, scale, shift


def _is_by_channel(step: Node, layer: Node, filters: int) -> bool:
    shape, wanted = value_of(step.args[1]).shape, [1, filters, 1, 1][: value_of(layer).dim()]
    return value_of(step).dtype == torch.float32 and list(shape) in (wanted, wanted[1:])


def _before_flattening(rows: Node) -> Any:
    if rows.target not in (aten.view.default, aten._unsafe_view.default, aten.flatten.using_ints):
        return None
    images, *sizes = value_of(rows.args[0]).shape
    is_plain = len(sizes) == 3 and all(isinstance(size, int) for size in sizes)
    return rows.args[0] if is_plain and is_known(images == value_of(rows).shape[0]) else None
