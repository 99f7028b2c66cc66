"""The end of a YOLO head, which joins its levels as planes, though our kernel writes each pixel's channels together.

- The sigmoid of joined class scores goes before the join, and so into each level's last layer. The scores are then
  joined by pixel, which is a plain copy, and so is their join with the boxes.
- A layer with one filter over a softmax, as in a distribution focal loss, is written as the weighted sum that it is.
  Inductor computes that with the softmax, where our kernel would need the probabilities in memory and transposed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._compat.inductor import is_training_graph
from .._compat.shapes import is_known
from .._core.settings import Settings
from ..passes.nodes import CAST, add_call, replace, value_of
from ..passes.pin_strides import pin_strides
from .choice import is_plain, may_rewrite

aten = torch.ops.aten
_SWAP = [0, 2, 1]


def dense_heads(module: GraphModule, settings: Settings) -> None:
    for node in [] if is_training_graph() else list(module.graph.nodes):
        rewrite = _scores_by_pixel if _is_joined_scores(node) else _weighted_sum if _weighs_a_softmax(node) else None
        if rewrite and may_rewrite(value_of(node), settings):
            pin_strides(module)
            rewrite(node)


def _joins_along(node: Any, axis: int) -> bool:
    is_join = node.target is aten.cat.default and all(value_of(piece).dim() == 3 for piece in node.args[0])
    return is_join and [*node.args, node.kwargs.get("dim", 0)][1] % 3 == axis


def _is_joined_scores(node: Any) -> bool:
    if node.target is not aten.sigmoid.default or not _joins_along(joined := node.args[0], 2) or len(joined.users) > 1:
        return False
    return all(_is_level(piece) and value_of(piece).dtype == value_of(node).dtype for piece in joined.args[0])


def _is_level(piece: Any) -> bool:
    is_flattened = piece.target is aten.reshape.default and piece.args[0].target is aten.convolution.default
    return is_flattened and is_known(value_of(piece).shape[1] == value_of(piece.args[0]).shape[1])


def _scores_by_pixel(sigmoid: Any) -> None:
    joined, call = sigmoid.args[0], partial(add_call, sigmoid)
    with sigmoid.graph.inserting_before(sigmoid):
        scores = _join_by_pixel(call, [call(aten.sigmoid.default, level) for level in joined.args[0]], 1)
    replace(scores, sigmoid, joined)
    for user in [user for user in scores.users if _joins_along(user, 1)]:
        with user.graph.inserting_before(user):
            replace(_join_by_pixel(partial(add_call, user), user.args[0], 2), user)


def _join_by_pixel(call: Callable[..., Node], pieces: Any, axis: int) -> Node:
    joined = call(aten.cat.default, [call(aten.permute.default, piece, _SWAP) for piece in pieces], axis)
    return call(aten.permute.default, joined, _SWAP)


def _weighs_a_softmax(node: Any) -> bool:
    if node.target is not aten.convolution.default:
        return False
    input, weight, bias, stride, padding, *options = node.args
    if bias or not is_plain(input, weight, stride, padding, *options) or [*stride, *padding] != [1, 1, 0, 0]:
        return False
    while input.target is CAST:
        input = input.args[0]
    filters, _, *window = value_of(weight).shape
    is_share = input.target is aten.div.Tensor and getattr(input.args[1], "target", None) is aten.sum.dim_IntList
    return is_share and [filters, *window] == [1, 1, 1]


def _weighted_sum(node: Any) -> None:
    call = partial(add_call, node)
    with node.graph.inserting_before(node):
        products = call(aten.mul.Tensor, *(call(CAST, operand, torch.float32) for operand in node.args[:2]))
        replace(call(CAST, call(aten.sum.dim_IntList, products, [1], True), value_of(node).dtype), node)
