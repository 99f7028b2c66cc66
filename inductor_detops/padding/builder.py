"""Adds nodes to a graph of ATen ops, each with its fake result. A size is given as a sympy expression."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from .._compat.shapes import FloorDiv, Max, Min, expression
from ..passes.nodes import value_of

aten, prims = torch.ops.aten, torch.ops.prims
_ON_SIZES = {sympy.Add: operator.add, sympy.Mul: operator.mul, FloorDiv: operator.floordiv}
_ON_SIZES |= {Min: torch.sym_min, Max: torch.sym_max}


class NotPadded(Exception):
    """A node gets no twin, so the host has to learn its sizes. The message says why."""


def shape_of(node: Node) -> list[sympy.Expr]:
    return [expression(size) for size in value_of(node).shape]


def fold(operations: Mapping[type, Any], size: sympy.Expr, leaf: Callable[..., Any], call: Callable[..., Any]) -> Any:
    """Calls the operation at the root of ``size`` on what ``leaf`` makes of its operands."""
    if size.func not in operations:
        raise NotPadded(f"the size {size} cannot be computed there")
    return functools.reduce(functools.partial(call, operations[size.func]), map(leaf, size.args))


class Builder:
    """Nodes go in front of ``self.place``, which only moves on. So what was built once can be used again."""

    place: Node

    def __init__(self, *, for_inductor: bool) -> None:
        self.for_inductor = for_inductor  # Its graphs are decomposed further than an exported program.
        self.sizes: dict[sympy.Expr, Node] = {}
        self._inputs: dict[sympy.Expr, tuple[Node, int]] = {}

    def learn_sizes(self, node: Node) -> None:
        """Of a node that stays in the graph."""
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            self.sizes.setdefault(expression(value), node)
        elif isinstance(value, torch.Tensor):
            for axis, size in enumerate(shape_of(node)):
                self._inputs.setdefault(size, (node, axis))

    def add(self, value: Any, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self.place.graph.inserting_before(self.place):
            node = self.place.graph.call_function(target, args, kwargs)
        kept = ("stack_trace", "nn_module_stack", "original_aten", "custom")
        node.meta.update({key: self.place.meta[key] for key in kept if key in self.place.meta}, val=value)
        return node

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        args, kwargs = map_aggregate((args, kwargs), lambda x: self.size(x) if isinstance(x, sympy.Expr) else x)
        return self.add(target(*map_arg(args, value_of), **map_arg(kwargs, value_of)), target, *args, **kwargs)

    def size(self, size: sympy.Expr) -> Any:
        if size.is_Integer:
            return int(size)
        if size not in self.sizes:
            if size in self._inputs:
                self.sizes[size] = self(aten.sym_size.int, *self._inputs[size])
            elif size.is_Pow and size.exp.is_Integer and size.exp > 1:
                self.sizes[size] = self(operator.mul, size.base, size.base ** (size.exp - 1))
            else:
                self.sizes[size] = fold(_ON_SIZES, size, self.size, self)
        return self.sizes[size]

    def scalar(self, value: Any, dtype: torch.dtype, device: torch.device) -> Node:
        return self(aten.full.default, [], value, dtype=dtype, device=device)

    def positions(self, length: sympy.Expr, device: torch.device) -> Node:
        options = {"dtype": torch.int64, "device": device}
        if self.for_inductor:
            return self(prims.iota.default, length, start=0, step=1, requires_grad=False, **options)
        return self(aten.arange.start_step, 0, length, **options)

    def cast(self, tensor: Node, dtype: torch.dtype) -> Node:
        if self.for_inductor:
            return self(prims.convert_element_type.default, tensor, dtype)
        return self(aten._to_copy.default, tensor, dtype=dtype)

    def where(self, condition: Node, tensor: Node, otherwise: Any) -> Node:
        if not isinstance(otherwise, Node):
            otherwise = self.scalar(otherwise, value_of(tensor).dtype, value_of(tensor).device)
        return self(aten.where.self, condition, tensor, otherwise)

    def take(self, tensor: Node, axis: int, rows: Node) -> Node:
        return self(aten.index.Tensor, tensor, [*[None] * axis, rows])

    def take_clamped(self, tensor: Node, axis: int, rows: Node) -> Node:
        """For rows whose padding may lie past the end."""
        last = self.scalar(shape_of(tensor)[axis] - 1, torch.int64, value_of(rows).device)
        return self.take(tensor, axis, self(aten.minimum.default, rows, last))

    def parts(self, results: Node) -> list[Node]:
        return [self(operator.getitem, results, index) for index in range(len(value_of(results)))]
