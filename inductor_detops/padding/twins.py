"""What a rule works with: the twins so far, and the ways to keep their padding out of a result."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._compat.shapes import bound_symbols, expression
from ..passes.nodes import arguments_of, value_of
from .builder import NotPadded, aten, shape_of
from .counts import Counts

# Only here does a count say how many rows a result has. Anywhere else it is a value.
_SIZE_ARGUMENTS = ("size", "shape", "length", "N")

Rule = Callable[["Twins", Node], Node | list[Node]]
RULES: dict[Any, Rule] = {}
COSTLY: set[Any] = set()  # Ops on which rows of padding waste much time.


def rule(*targets: Any, costly: bool = False) -> Callable[[Rule], Rule]:
    """For a function that builds the twin of a call of these ops, or raises ``NotPadded``."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(targets, function))
        COSTLY.update(targets if costly else ())
        return function

    return register


def size_given(argument: Any) -> sympy.Expr:
    return expression(value_of(argument) if isinstance(argument, Node) else argument)


class Twins:
    def __init__(self, counts: Counts) -> None:
        self.counts, self.build = counts, counts.build
        self.of: dict[Node, Any] = {}  # A node, or a list for an op with several results.
        self.numbers: set[Node] = set()  # Those that are computed from counts. They are built only if they are needed.
        self.zeroed: set[Node] = set()  # The twins whose padding is known to be zeros.
        self.selections: dict[str, tuple[Node, sympy.Symbol]] = {}  # For a mask, where it is true and how often.

    def __getitem__(self, node: Any) -> Any:
        return self.of.get(node, node)

    def axis(self, node: Node) -> int | None:
        """The axis along which the node's twin is padded."""
        axes = [axis for axis, size in enumerate(shape_of(node)) if self.counts.within(size)]
        if len(axes) > 1:
            raise NotPadded("two of its sizes depend on data")
        return axes[0] if axes else None

    def is_padded_along(self, node: Node, dim: int) -> bool:
        axis = self.axis(node)
        return axis is not None and axis == dim % value_of(node).dim()

    def own_rows(self, size: sympy.Expr) -> Node:
        """For each row of a twin, whether it is not padding."""
        positions = self.build.positions(self.counts.bound(size), self.counts.device)
        return self.build(aten.lt.Tensor, positions, self.counts.tensor(size))

    def filled(self, node: Node, value: Any, twin: Node | None = None) -> Node:
        """The node's twin, or something of its shape, with ``value`` for padding."""
        twin, axis = twin or self[node], self.axis(node)
        if axis is None or (twin in self.zeroed and value == 0):
            return twin
        own = self.own_rows(shape_of(node)[axis])
        for _ in shape_of(node)[axis + 1 :]:
            own = self.build(aten.unsqueeze.default, own, -1)
        return self.build.where(own, twin, value)

    def new_symbol(self, node: Node, size: sympy.Expr) -> sympy.Symbol:
        """``size``, if the node is where it comes from. An assertion may have tied it to another size."""
        if size not in bound_symbols(self.counts.shape_env, node) or self.counts.within(size):
            raise NotPadded("its size is asserted to equal another")
        return size

    def again(self, node: Any, **changes: Any) -> Node | list[Node]:
        """The same call on the twins, but for the arguments in ``changes``."""

        def padded(name: str, argument: Any) -> Any:
            def one(each: Node) -> Any:
                if each in self.numbers and name not in _SIZE_ARGUMENTS:
                    raise NotPadded(f"its {name} is a count")
                return self.counts.bound(size_given(each)) if each in self.numbers else self[each]

            return changes[name] if name in changes else map_arg(argument, one)

        given = {name: padded(name, argument) for name, argument in arguments_of(node).items()}
        names = list(given)[: len(node.args)]
        named = {name: given[name] for name in (*node.kwargs, *changes) if name not in names}
        twin = self.build(node.target, *(given[name] for name in names), **named)
        return twin if isinstance(value_of(twin), torch.Tensor) else self.build.parts(twin)
