"""Ops that choose rows by their values: masks, ``topk`` and ``sort``."""

import math
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..passes.nodes import arguments_of, value_of
from .builder import NotPadded, aten, shape_of
from .counts import Count
from .rowwise import along_other_axes
from .twins import Twins, rule, size_given


def _spelling(node: Any, depth: int = 6) -> str:
    """Alike for masks that are alike by construction, as in ``boxes[scores > t], labels[scores > t]``."""
    is_plain = torch.Tag.pointwise in getattr(node.target, "tags", ()) or getattr(node.target, "is_view", False)
    if not (depth and is_plain) or node.is_impure():
        return node.name
    return f"{node.target}{map_arg((node.args, node.kwargs), lambda each: _spelling(each, depth - 1))}"


def _select(twins: Twins, mask: Node) -> tuple[Node, Node]:
    """The flat indices at which it is true, and their number."""
    build, size = twins.build, sympy.Mul(*shape_of(twins[mask]))
    chosen = build(aten.reshape.default, twins.filled(mask, False, build.cast(twins[mask], torch.bool)), [size])
    ones, positions = build.cast(chosen, torch.int64), build.positions(size, twins.counts.device)
    count, ahead = build(aten.sum.dim_IntList, ones, [0]), build(aten.cumsum.default, ones, 0)
    # The others follow in their order, so that every index is in range and no two threads write to one place.
    behind = build(aten.add.Tensor, build(aten.sub.Tensor, positions, ahead), count)
    places = build.where(chosen, build(aten.sub.Tensor, ahead, 1), behind)
    return build(aten.scatter.src, positions, 0, places, positions), count


def indices_of(twins: Twins, mask: Node, node: Node, axis: int) -> list[Node]:
    """For each axis of the mask, where it is true. Their number is that size of the node's result."""
    build, counts, size = twins.build, twins.counts, shape_of(node)[axis]
    if not shape_of(mask) or value_of(mask).device != counts.device:
        raise NotPadded("its mask has no dimensions, or is on another device")
    rest, symbol = twins.selections.get(_spelling(mask), (None, None))
    if rest is None or symbol not in counts.symbols:
        symbol, (rest, count) = twins.new_symbol(node, size), _select(twins, mask)
        counts.symbols[symbol] = Count(count, sympy.Mul(*shape_of(mask)))
        twins.selections[_spelling(mask)] = rest, symbol
    elif size.xreplace(counts.aliases) != symbol:
        counts.aliases[twins.new_symbol(node, size)] = symbol
    columns = []
    for side in map(counts.tensor, shape_of(twins[mask])[:0:-1]):
        columns.append(build(aten.remainder.Tensor, rest, side))
        rest = build(aten.div.Tensor_mode, rest, side, rounding_mode="floor")
    return [rest, *columns[::-1]]


@rule(aten.nonzero.default)
def _nonzero(twins: Twins, node: Any) -> Any:
    columns = [twins.build(aten.unsqueeze.default, each, 1) for each in indices_of(twins, node.args[0], node, 0)]
    return twins.build(aten.cat.default, columns, 1) if len(columns) > 1 else columns[0]


@rule(aten.topk.default)
def _topk(twins: Twins, node: Any) -> Any:
    build, (tensor, k, dim, largest, _) = twins.build, arguments_of(node).values()
    if not twins.is_padded_along(tensor, dim):
        return along_other_axes(twins, node)
    if not (largest and value_of(tensor).is_floating_point()):
        raise NotPadded("no value is sure to rank last in it")
    most = twins.counts.bound(size_given(k))
    if not twins.counts.at_most(most, shape_of(twins[tensor])[dim]):
        raise NotPadded("its k may have more padding than its input")
    # It breaks ties as it likes, so no row may be as low as the padding.
    lowest = torch.finfo(value_of(tensor).dtype).min
    keys = twins.filled(tensor, -math.inf, build(aten.clamp_min.default, twins[tensor], lowest))
    _, rows = build.parts(build(aten.topk.default, keys, most, dim))
    return [build(aten.gather.default, twins[tensor], dim, rows), rows]


@rule(aten.sort.default, aten.sort.stable)
def _sort(twins: Twins, node: Any) -> Any:
    tensor, given = node.args[0], arguments_of(node)
    if not twins.is_padded_along(tensor, given["dim"]):
        return along_other_axes(twins, node)
    dtype, descending = value_of(tensor).dtype, given["descending"]
    if dtype.is_floating_point:
        last = -math.inf if descending else math.nan
    elif dtype == torch.bool:
        last = not descending
    else:
        last = torch.iinfo(dtype).min if descending else torch.iinfo(dtype).max
    options = {"stable": True, "dim": given["dim"], "descending": descending}
    return twins.build.parts(twins.build(aten.sort.stable, twins.filled(tensor, last), **options))
