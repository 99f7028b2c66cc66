"""Ops that move rows. Where a row goes depends on counts, so each becomes a gather."""

import itertools
import math
from typing import Any

import sympy
import torch
from torch.fx import Node

from .._compat.shapes import Max, Min
from ..passes.nodes import arguments_of, value_of
from .builder import NotPadded, aten, shape_of
from .rowwise import along_other_axes
from .selecting import indices_of
from .twins import Twins, rule, size_given


def _rows_from(twins: Twins, tensor: Node, axis: int, start: sympy.Expr, length: sympy.Expr) -> Node:
    build, counts = twins.build, twins.counts
    if start == 0 and counts.bound(length) == shape_of(twins[tensor])[axis]:
        return twins[tensor]
    _require_a_row(twins, tensor, axis)
    rows = build(aten.add.Tensor, build.positions(counts.bound(length), counts.device), counts.tensor(start))
    return build.take_clamped(twins[tensor], axis, rows)


def _require_a_row(twins: Twins, tensor: Node, axis: int) -> None:
    if not twins.counts.at_most(1, shape_of(twins[tensor])[axis]):
        raise NotPadded("it may have no row from which to take the padding")


@rule(aten.slice.Tensor)
def _slice(twins: Twins, node: Any) -> Any:
    tensor, dim, start, end, step = arguments_of(node).values()
    axis = dim % value_of(tensor).dim()
    if not (twins.is_padded_along(tensor, dim) or end in twins.numbers):
        return along_other_axes(twins, node)
    size, start, counts = shape_of(tensor)[axis], size_given(start or 0), twins.counts
    end = size if end is None or end == torch.iinfo(torch.int64).max else size_given(end)
    if step != 1 or not (counts.at_most(0, start) and counts.at_most(0, end)):
        raise NotPadded("it has a step, or counts from the end")
    length = shape_of(node)[axis]
    if length.is_Symbol and not counts.within(length):
        length = Min(end, size) if start == 0 else Max(Min(end, size) - start, 0)
        counts.aliases[twins.new_symbol(node, shape_of(node)[axis])] = length.xreplace(counts.aliases)
    return _rows_from(twins, tensor, axis, start, length)


@rule(aten.split_with_sizes.default)
def _split(twins: Twins, node: Any) -> Any:
    tensor, lengths, dim = arguments_of(node).values()
    if not twins.is_padded_along(tensor, dim):
        return along_other_axes(twins, node)
    lengths, axis = list(map(size_given, lengths)), dim % value_of(tensor).dim()
    starts = itertools.accumulate(lengths, initial=sympy.S.Zero)
    return [_rows_from(twins, tensor, axis, *part) for part in zip(starts, lengths, strict=False)]


@rule(aten.cat.default)
def _cat(twins: Twins, node: Any) -> Any:
    build, counts, (parts, dim) = twins.build, twins.counts, arguments_of(node).values()
    joined: Any = twins.again(node)
    if not any(twins.is_padded_along(part, dim) for part in parts[:-1]):
        return joined
    axis = dim % value_of(node).dim()
    rows = positions = build.positions(shape_of(joined)[axis], counts.device)
    for start in itertools.accumulate(shape_of(part)[axis] for part in parts[:-1]):
        beyond = build(aten.sub.Tensor, positions, counts.tensor(start))
        moved = build(aten.add.Tensor, beyond, counts.tensor(counts.bound(start)))
        rows = build.where(build(aten.ge.Scalar, beyond, 0), moved, rows)
    return build.take_clamped(joined, axis, rows)


@rule(aten.view.default, aten.reshape.default, aten._unsafe_view.default)
def _reshape(twins: Twins, node: Any) -> Any:
    build, counts, tensor = twins.build, twins.counts, node.args[0]
    before, after, shape = twins.axis(tensor), twins.axis(node), list(map(counts.bound, shape_of(node)))
    if before is None or after is None:
        raise NotPadded("its size is asserted to equal another")
    if math.prod(shape_of(tensor)[:before]) == math.prod(shape_of(node)[:after]):
        return build(aten.reshape.default, twins[tensor], shape)

    # The padding lies between runs of elements, and the runs have another length afterwards.
    def run(of: Node, axis: int) -> tuple[Node, Node]:
        length = sympy.Mul(*shape_of(of)[axis:])
        return counts.tensor(Max(length, 1)), counts.tensor(counts.bound(length))

    rows = build.positions(sympy.Mul(*shape), counts.device)
    for old, new in (run(node, after)[::-1], run(tensor, before)):
        whole = build(aten.mul.Tensor, build(aten.div.Tensor_mode, rows, old, rounding_mode="floor"), new)
        rows = build(aten.add.Tensor, whole, build(aten.remainder.Tensor, rows, old))
    flat = build(aten.reshape.default, twins[tensor], [-1])
    return build(aten.reshape.default, build.take_clamped(flat, 0, rows), shape)


def _safe_index(twins: Twins, tensor: Node, axis: int, index: Node) -> Node:
    """Its padding names row 0. A negative index counts from the tensor's own end, and one past it stays an error."""
    build, twin = twins.build, twins[index]
    if twins.is_padded_along(tensor, axis):
        size, twin = shape_of(tensor)[axis], build.cast(twin, torch.int64)
        count = twins.counts.tensor(size)
        twin = build.where(build(aten.lt.Scalar, twin, 0), build(aten.add.Tensor, twin, count), twin)
        inside = build(aten.logical_and.default, build(aten.ge.Scalar, twin, 0), build(aten.lt.Tensor, twin, count))
        twin = build.where(inside, twin, twins.counts.bound(size))
    if index in twins.of:
        _require_a_row(twins, tensor, axis)
    return twins.filled(index, 0, twin)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(twins: Twins, node: Any) -> Any:
    tensor, indices = node.args
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if any(value_of(index).dtype in (torch.bool, torch.uint8) for _, index in given):
        if len(given) > 1:
            raise NotPadded("it has a mask beside other indices")
        ((axis, mask),) = given
        return twins.again(node, indices=[*[None] * axis, *indices_of(twins, mask, node, axis)])
    if any(value_of(index).device != twins.counts.device for _, index in given):
        raise NotPadded("an index is on another device")
    safe = [index and _safe_index(twins, tensor, axis, index) for axis, index in enumerate(indices)]
    return twins.again(node, indices=safe)


@rule(aten.index_select.default, aten.gather.default)
def _gather(twins: Twins, node: Any) -> Any:
    tensor, dim, index = node.args[:3]
    if node.target is aten.gather.default and twins.axis(index) not in (None, dim % len(shape_of(index))):
        axis: Any = twins.axis(index)
        if not twins.counts.at_most(shape_of(index)[axis], shape_of(tensor)[axis]):
            raise NotPadded("its index may have more rows than its input")
    return twins.again(node, index=_safe_index(twins, tensor, dim, index))
