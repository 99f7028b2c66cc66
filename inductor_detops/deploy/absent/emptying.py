"""What need not be computed for a slot that has no image: its filters keep nothing, and so need no input either."""

from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ..._compat.shapes import bound_symbols
from ...padding.detection import SUPPRESSIONS
from ...passes.nodes import arguments_of, value_of
from . import axes
from .axes import dims_of, name_of, shape, tensors_of
from .owners import Owners, takes_no_values

_NEED_A_ROW = ("amax", "amin", "argmax", "argmin", "max", "min", "median", "select")


def _is_mask(node: Any) -> bool:
    return isinstance(node, Node) and value_of(node).dtype in (torch.bool, torch.uint8)


def _filtered(node: Any) -> list[Node]:
    """If it keeps some of the rows that it is given, the inputs that have those rows."""
    if name_of(node) == "nonzero" or (name_of(node) == "where" and len(node.args) == 1):
        inputs = [node.args[0]]
    elif name_of(node) == "index" and len(node.args[1]) == 1 and _is_mask(node.args[1][0]):
        inputs = tensors_of(node)
    else:
        inputs = tensors_of(node) if node.target in SUPPRESSIONS else []
    return [each for each in inputs if shape(each)]


class Emptying:
    """The tensors of one slot that have no rows while it has no image."""

    def __init__(self, graph: Graph, owners: Owners, slot: int, present: sympy.Symbol, shape_env: Any) -> None:
        self.owners, self.slot, self.shape_env = owners, slot, shape_env
        self.zeros = {present: sympy.Integer(0)}
        self.needs: dict[Node, dict[Node, int | None]] = {}  # The inputs that a node takes cut, and along which axis.
        self.axis: dict[Node, int] = {}  # Of each node that is cut itself.
        for node in graph.nodes:
            self._find_filter(node)
        if any(map(self._needs_rows, graph.nodes)) or any(shape_env.var_to_range[s].lower > 0 for s in self.zeros):
            self.zeros, self.needs = {present: sympy.Integer(0)}, {}
        for node in reversed(graph.nodes):
            if owners.of.get(node) == slot and node not in self.needs and not self._is_empty(node):
                self._cut_if_all_agree(node)

    def _vanishes(self, size: sympy.Expr) -> bool:
        return bool(size.free_symbols & self.zeros.keys()) and size.xreplace(self.zeros) == 0

    def _is_empty(self, node: Node) -> bool:
        return any(map(self._vanishes, shape(node)))

    def _find_filter(self, node: Any) -> None:
        if not axes.holds_tensors(node):
            return
        rows = _filtered(node)
        if rows and not self._is_empty(rows[-1]) and self.owners.of.get(node) == self.slot:
            self.needs[node] = dict.fromkeys(rows, 0)
        elif name_of(node) == "index" and node.args[1][0] and self._is_empty(node.args[1][0]):
            if self.owners.of.get(node.args[0]) == self.slot and not self._is_empty(node.args[0]):
                self.needs[node] = {node.args[0]: 0}
        elif not (rows or name_of(node) == "slice") or not self._is_empty(node.args[0]):
            return
        self.zeros |= dict.fromkeys(bound_symbols(self.shape_env, node), sympy.Integer(0))

    def _needs_rows(self, node: Any) -> bool:
        """Whether it could fail on that, as it would if the model relies on always finding something."""
        name = name_of(node)
        if name == "_assert_scalar" and isinstance(node.args[0], Node):
            value = value_of(node.args[0])
            condition = value.node.expr if isinstance(value, torch.SymBool) else sympy.true
            then = condition.xreplace(self.zeros)
            return then is sympy.false or (isinstance(then, sympy.Eq) and then != condition)
        if name in _NEED_A_ROW and "other" not in arguments_of(node):
            return any(self._vanishes(size) for dim, size in enumerate(shape(node.args[0])) if dim in dims_of(node))
        if name == "masked_scatter" or (name == "index_put" and any(map(_is_mask, node.args[1]))):
            return self._is_empty(node.args[2]) and not self._is_empty(node.args[0])
        # A count that was asserted to equal another has lost its own symbol.
        has_new_rows = axes.holds_tensors(node) and node.meta.get("unbacked_bindings") and node not in self.needs
        if has_new_rows and self._is_empty(node):
            return not any(map(self._is_empty, tensors_of(node)))
        return node in self.needs and not self._is_empty(node)

    def _cut_if_all_agree(self, node: Any) -> None:
        readers = [user for user in node.users if not takes_no_values(user) and user not in self.owners.joins]
        if any(node not in self.needs.get(user, ()) for user in readers) or node.meta.get("unbacked_bindings"):
            return
        wanted = [axis for user in readers if (axis := self.needs[user][node]) is not None]
        is_tensor = isinstance(value_of(node), torch.Tensor)
        if not is_tensor and len(set(wanted)) != 1:
            return
        for axis in [*wanted[:1], *range(len(shape(node)) if is_tensor else 0)]:
            links: Any = {} if node in self.owners.picks else axes.links(node, axis)
            if axes.is_reshape(node) and node not in self.owners.picks:
                links = {node.args[0]: None} if shape(node.args[0]) else None
            if links is not None:
                self.axis[node], self.needs[node] = axis, links
                return
