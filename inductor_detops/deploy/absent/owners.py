"""Whose pixels each tensor of the graph comes from: no image's, one slot's, or all slots' side by side on an axis."""

import operator
from typing import Any, NoReturn

from torch.fx import Graph, Node

from ...passes.nodes import arguments_of, source_line
from ..batches import CANNOT
from . import axes
from .axes import are_equal, dims_of, name_of, shape, tensors_of

MANY = -1


def takes_no_values(node: Node) -> bool:
    """Of the tensor that it is given."""
    name = name_of(node)
    return name.startswith(("new_", "sym_")) or name == "_assert_tensor_metadata"


class Owners:
    """It refuses a model that it sees to mix images, since a repeated image would change the others' results."""

    def __init__(self, graph: Graph, slots: list[Node]) -> None:
        self.slots = len(slots)
        self.of: dict[Node, int] = {node: slot for slot, node in enumerate(slots)}  # A slot, or MANY.
        self.batch_axis: dict[Node, int] = {}
        self.links: dict[Node, dict[Node, int]] = {}  # Of each batch that is computed from another, slot by slot.
        self.joins: set[Node] = set()  # Batches that are one tensor of each slot, stacked or concatenated.
        self.picks: dict[Node, Node] = {}  # One slot's part, and the batch that it is of.
        self.lost: list[Node] = []  # These take a batch, and nothing is known of what they give.
        self.doubtful: list[Node] = []  # These go along the rows of several images that are no batch.
        self._filled: dict[Node, int] = {}  # How many slots have been written to a batch in the making.
        for node in graph.nodes:
            if axes.holds_tensors(node) and node not in self.of and not takes_no_values(node):
                self._visit(node)

    def _visit(self, node: Any) -> None:
        owners = {self.of[each] for each in tensors_of(node) if each in self.of}
        batches = [each for each in tensors_of(node) if each in self.batch_axis]
        if not owners or self._is_blank(node):
            return
        if axes.is_pointwise(node) and len(owners - {MANY}) > 1 - bool(batches):
            _refuse(node)
        self.of[node] = owners.pop() if len(owners) == 1 else MANY
        if name_of(node) in axes.ROI_OPS:
            batches = [each for each in batches if each is node.args[1]]
        if not (self._join(node) or self._fill(node) or self._pick(node)) and batches:
            self._follow(node, batches)
        elif not batches and name_of(node) in axes.MIXING.split() and self.of[node] == MANY and 0 in dims_of(node):
            self.doubtful.append(node)

    def _join(self, node: Any) -> bool:
        parts = node.args[0] if name_of(node) in ("cat", "stack") else []
        if [self.of.get(part) for part in parts] != list(range(self.slots)):
            return False
        (dim,) = dims_of(node)
        if name_of(node) == "stack" or all(are_equal(shape(part)[dim], shape(parts[0])[dim]) for part in parts):
            self.batch_axis[node] = dim
            self.joins.add(node)
        return node in self.joins

    def _is_blank(self, node: Any) -> bool:
        """The next place in a batch in the making."""
        return name_of(node) == "select" and node.args[1:] == (0, self._filled.get(node.args[0]))

    def _fill(self, node: Any) -> bool:
        """``batch[slot] = image``"""
        if name_of(node) != "select_scatter" or node.args[2] != 0 or shape(node)[0] != self.slots:
            return False
        batch, part, _, slot = node.args
        if self.of.get(part) != slot:
            return False
        if self.batch_axis.get(batch) == 0:
            self.batch_axis[node] = 0
        elif slot == self._filled.get(batch, None if batch in self.of else 0):
            self._filled[node] = slot + 1
            if slot + 1 == self.slots:
                self.batch_axis[node] = 0
        return True

    def _splits(self, node: Any) -> bool:
        """A batch into its slots."""
        if name_of(node) not in ("split", "split_with_sizes", "unbind") or node.args[0] not in self.batch_axis:
            return False
        (dim,), parts = dims_of(node), node.meta["val"]
        sizes = {str(part.shape) for part in parts}
        return dim == self.batch_axis[node.args[0]] and len(parts) == self.slots and len(sizes) == 1

    def _pick(self, node: Any) -> bool:
        source, name = node.args[0], name_of(node)
        if node.target is operator.getitem and self._splits(source):
            self.picks[node], self.of[node] = source.args[0], node.args[1]
        elif name in ("select", "slice") and dims_of(node) == {self.batch_axis.get(source)}:
            axis, slot = self.batch_axis[source], arguments_of(node)["index" if name == "select" else "start"] or 0
            is_one = name == "select" or shape(node)[axis] == 1
            if is_one and isinstance(slot, int) and shape(source)[axis] == self.slots:
                self.picks[node], self.of[node] = source, slot % self.slots
        return node in self.picks or self._splits(node)

    def _follow(self, node: Any, batches: list[Node]) -> None:
        first = self.batch_axis[batches[0]]
        if node.meta.get("unbacked_bindings"):  # Made again, it would have another size than its readers know.
            self.lost.append(node)
            return
        if axes.is_reshape(node) and (axis := axes.axis_after_reshape(node, first, self.slots)) is not None:
            self.batch_axis[node], self.links[node] = axis, {node.args[0]: first}
            return
        for axis in range(0 if axes.is_reshape(node) else len(shape(node))):
            links = axes.links(node, axis)
            if links and all(links.get(each) == self.batch_axis[each] for each in batches):
                self.batch_axis[node], self.links[node] = axis, links
                return
        if axes.uses_batch_statistics(node) or (name_of(node) in axes.MIXING.split() and first in dims_of(node)):
            _refuse(node)
        self.lost.append(node)


def _refuse(node: Node) -> NoReturn:
    raise RuntimeError(
        f"{CANNOT}: {node.target} mixes the images of a call, so that its result depends on how many there are.\n"
        f"{source_line(node)}"
    )
