"""Looks through what a convolution's operands were made by, where the kernel can read the originals instead."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._compat.shapes import is_known
from ..passes.nodes import CAST, add_call, value_of
from .ops import MOST_PARTS, Layer, fused_convolution

aten = torch.ops.aten
_VIEWS = (aten.permute.default, aten.unsqueeze.default)


def read_originals(layer: Layer, readers: set[Node]) -> None:
    """Edits the layer. ``readers`` are the convolutions that will do the same, since any other needs the copy."""
    (input,) = layer.parts
    if input.target is aten.constant_pad_nd.default and _pads_with_zeros(*input.args):
        input, (left, right, above, below) = input.args[0], [*input.args[1], 0, 0][:4]
        layer.padding = list(map(operator.add, layer.padding, (above, left, below, right)))
    parts = _pieces(input) if _is_read_only_by(input, readers) else [input]
    found = [before_upsampling(part) for part in (parts if len(parts) <= MOST_PARTS else [input])]
    layer.parts, layer.zooms = [part for part, _ in found], [zoom for _, zoom in found]
    # Another convolution's result that is in memory as fp32 anyway is rounded as the kernel reads it.
    if all(_narrows(part) and part.args[0].target is fused_convolution for part in layer.parts):
        layer.parts = [part.args[0] for part in layer.parts]
    layer.weight = wide_weight(layer.weight) or layer.weight


def _is_read_only_by(node: Node, readers: set[Node]) -> bool:
    return all(user in readers or (_passes_on(user) and _is_read_only_by(user, readers)) for user in node.users)


def _passes_on(node: Node) -> bool:
    return node.target in (CAST, aten.cat.default)


def _pads_with_zeros(_: Any, amounts: Any, value: Any = 0) -> bool:
    return value == 0 and len(amounts) <= 4 and all(isinstance(n, int) and n >= 0 for n in amounts)


def _pieces(node: Any) -> list[Node]:
    """What a concatenation along the channels joins, in its dtype. Autocast may have widened them on the way."""
    dtype, joined = value_of(node).dtype, node.args[0] if _narrows(node) else node
    if joined.target is not aten.cat.default or [*joined.args, 0][1] not in (1, -3):
        return [node]
    parts = [part for piece in joined.args[0] for part in _pieces(_in_dtype(piece, dtype))]
    fits = all(
        value.dtype == dtype and value.dim() == 4 and isinstance(value.shape[1], int) and value.shape[1] > 0
        for value in map(value_of, parts)
    )
    return parts if fits else [node]


def _in_dtype(node: Any, dtype: torch.dtype) -> Node:
    """The node before it was widened from that dtype, if it was."""
    is_widened = node.target is CAST and value_of(node).dtype == torch.float32
    return node.args[0] if is_widened and value_of(node.args[0]).dtype == dtype else node


def before_upsampling(node: Any) -> tuple[Node, int]:
    """The node as a source that nearest-neighbour upsampling enlarges ``2 ** zoom`` times, and that zoom."""
    picked, dtype = node, value_of(node).dtype
    while picked.target is aten.clone.default or (_narrows(picked) and value_of(picked).dtype == dtype):
        picked = picked.args[0]
    if picked.target is not aten._unsafe_index.Tensor or value_of(picked).dim() != 4:
        return node, 0
    source, indices = _in_dtype(picked.args[0], dtype), picked.args[1]
    if len(indices) != 4 or list(indices[:2]) != [None, None] or None in indices[2:]:
        return node, 0
    rows, columns = indices[2:]
    is_grid = rows.target is aten.unsqueeze.default and rows.args[1] in (-1, 1) and value_of(source).dim() == 4
    for zoom in (1, 2, 3) if is_grid and value_of(source).dtype == dtype else ():
        sides = zip((rows.args[0], columns), value_of(source).shape[2:], strict=True)
        if all(_repeats(index, side, 2**zoom) for index, side in sides):
            return source, zoom
    return node, 0


def _repeats(index: Any, side: Any, times: int) -> bool:
    """Whether the index is ``((arange(side * times) + offset) / times).long()`` with an offset from 0 to a half."""
    if index.target is not CAST or index.args[0].target is not aten.mul.Tensor:
        return False
    steps, scale = index.args[0].args
    if steps.target is aten.add.Tensor and steps.args[1] in (0, 0.5) and not steps.kwargs:
        steps = steps.args[0]
    if steps.target is not CAST or value_of(steps).dtype != torch.float32:
        return False
    steps = steps.args[0]
    while (steps.target, *steps.args[1:]) in ((aten.add.Tensor, 0), (aten.mul.Tensor, 1)):  # An older torch's arange.
        steps = steps.args[0]
    is_range = steps.target is torch.ops.prims.iota.default and (steps.kwargs["start"], steps.kwargs["step"]) == (0, 1)
    return is_range and is_known(value_of(steps).shape[0] == side * times) and _is_one_in(scale, times)


def _is_one_in(scale: Any, times: int) -> bool:
    if not isinstance(scale, Node):
        return scale == 1 / times
    if scale.target is not operator.truediv:
        return False
    sizes: Any = map_arg(scale.args, value_of)
    return is_known(sizes[0] * times == sizes[1])


def _narrows(node: Node) -> bool:
    return node.target is CAST and value_of(node.args[0]).dtype == torch.float32


def wide_weight(weight: Any) -> Node | None:
    """The fp32 weight that autocast narrows, if it does. The kernel rounds it while packing."""
    if weight.target in _VIEWS and (wide := wide_weight(weight.args[0])):
        return add_call(weight, weight.target, wide, *weight.args[1:])
    return weight.args[0] if _narrows(weight) else None
