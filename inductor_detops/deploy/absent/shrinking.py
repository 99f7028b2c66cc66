"""The walk that cuts each batch to the images that were given, and each other slot's tensors to all rows or none."""

import logging
import operator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..._compat.export import copy_size_conditions
from ..._compat.pytree import tree_leaves
from ..._compat.shapes import expression, on_fakes
from ...padding.builder import Builder, NotPadded, aten
from ...passes.nodes import source_line, value_of
from ..batches import CANNOT
from . import axes
from .axes import name_of, shape
from .emptying import Emptying
from .owners import Owners, takes_no_values

log = logging.getLogger(__package__)
_LAYERS = ("conv2d", "convolution", "conv_transpose2d", "deform_conv2d", "linear")


def skip_absent(traced: ExportedProgram, slots: int) -> ExportedProgram:
    """The program was traced with ``to_slots``."""
    program = traced.run_decompositions({})  # No op writes to another's result any more.
    copy_size_conditions(traced, program)
    (images,) = program.graph.find_nodes(op="placeholder", target=program.graph_signature.user_inputs[0])
    try:
        _Shrinker(program.graph_module, images, slots).run()
    except NotPadded as refusal:
        raise RuntimeError(f"{CANNOT}: {refusal}.") from None
    outputs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    for spec, node in outputs:
        spec.arg.name = node.name
    program.validate()
    return program


class _Shrinker:
    def __init__(self, module: GraphModule, images: Node, slots: int) -> None:
        self.module, self.slots, self.device = module, slots, value_of(images).device
        self.fake_mode, self.build = value_of(images).fake_mode, Builder(for_inductor=False)
        graph, shape_env = module.graph, self.fake_mode.shape_env
        numbers = [value_of(node) for node in graph.nodes if name_of(node) in ("item", "_local_scalar_dense")]
        self.count, *present = [expression(each) for each in numbers if expression(each).is_Symbol][:slots]
        self.present = [sympy.Integer(1), *present]
        pictures = [node for node in graph.nodes if name_of(node) == "index_select" and node.args[0] is images]
        self.owners = Owners(graph, pictures)
        self.plans = [Emptying(graph, self.owners, slot, present[slot - 1], shape_env) for slot in range(1, slots)]
        self.short: dict[Node, tuple[Node, int]] = {}  # What takes a node's place, and the axis along which it is cut.
        self.whole: dict[Node, Any] = {}  # What takes its place with the same shape.

    def run(self) -> None:
        graph = self.module.graph
        with on_fakes(self.fake_mode):
            for node in list(graph.nodes):
                self.build.place = node
                self._visit(node)
                if isinstance(new := self._stand_in(node), Node):
                    self.build.learn_sizes(new)
        graph.eliminate_dead_code()
        for view in (aten.view.default, aten._unsafe_view.default):
            for node in graph.find_nodes(op="call_function", target=view):
                with graph.inserting_before(node):  # What it is given may have other strides now.
                    reshape = graph.call_function(aten.reshape.default, node.args)
                node.replace_all_uses_with(reshape, propagate_meta=True)
                graph.erase_node(node)
        self.module.recompile()
        self._report()

    def _report(self) -> None:
        for node in self.owners.doubtful[:1]:
            log.warning(
                "%s runs over rows of several images. If that mixes them, the results are wrong for fewer than %d.\n%s",
                *(node.target, self.slots, source_line(node)),
            )
        zeros = {symbol for plan in self.plans for symbol in plan.zeros}
        layers = [node for node in self.module.graph.nodes if name_of(node) in _LAYERS and self.owners.of.get(node)]
        if left := [node for node in layers if not any(size.free_symbols & zeros for size in shape(node))]:
            cause = next(iter(self.owners.lost), left[0])
            log.warning(
                "%d of the model's layers run on %d images however few are given, since images cannot be told apart "
                "at %s. The results are right unless that mixes them.\n%s",
                *(len(left), self.slots, cause.target, source_line(cause)),
            )

    def _visit(self, node: Any) -> None:
        owners, slot = self.owners, self.owners.of.get(node, 0)
        plan = self.plans[slot - 1] if slot > 0 else None
        if takes_no_values(node):
            self._read_elsewhere(node)
        elif node in owners.joins:
            self.short[node] = self._joined(node), owners.batch_axis[node]
        elif node in owners.links:
            self._shorten(node, owners.batch_axis[node], owners.links[node], None)
        elif node in owners.picks:
            self._pick(node, slot, plan.axis.get(node) if plan else None)
        elif plan and node in plan.axis:
            self._shorten(node, plan.axis[node], plan.needs[node], slot)
        else:
            node.args, node.kwargs = self._arguments(node, plan.needs.get(node, {}) if plan else {}, slot)

    def _stand_in(self, node: Node) -> Any:
        return self.short[node][0] if node in self.short else self.whole.get(node, node)

    def _read_elsewhere(self, node: Any) -> None:
        """It must not keep a tensor alive that has been replaced."""
        source = node.args[0]
        if name_of(node).startswith("sym_") and axes.holds_tensors(source) and self._stand_in(source) is not source:
            self.whole[node] = self.build.size(expression(value_of(node)))
        else:
            node.args, node.kwargs = map_arg((node.args, node.kwargs), self._stand_in)

    def _length(self, size: sympy.Expr, slot: int | None) -> sympy.Expr:
        """What is left of an axis of a batch, or of one slot's tensor."""
        return axes.share_of(size, self.slots) * self.count if slot is None else size * self.present[slot]

    def _shape(self, node: Node, axis: int, slot: int | None) -> list[sympy.Expr]:
        return [self._length(size, slot) if index == axis else size for index, size in enumerate(shape(node))]

    def _first(self, tensor: Node, axis: int, length: sympy.Expr) -> Node:
        """A slice would have a size of its own, unless PyTorch could prove that the tensor is long enough."""
        rows = self.build.positions(length, value_of(tensor).device)
        return self.build(aten.index_select.default, tensor, axis, rows)

    def _cut(self, node: Node, axis: int | None, slot: int | None) -> Node:
        """With no axis, along any."""
        if node in self.short and (slot is None) == (node in self.owners.batch_axis):
            short, own = self.short[node]
            if axis in (own, None):
                return short
            if slot is not None:  # It has all its elements or none.
                return self.build(aten.reshape.default, short, self._shape(node, axis or 0, slot))
        return self._first(self._whole(node), axis or 0, self._length(shape(node)[axis or 0], slot))

    def _rows(self, slots: Node, share: sympy.Expr) -> Node:
        """Those that these slots have in a batch that is cut. One with no image has the last image's."""
        build = self.build
        last = build.scalar(self.count - 1, torch.int64, self.device)
        slots = build(aten.minimum.default, slots, last)
        if share == 1:
            return slots
        starts = build(aten.mul.Tensor, build(aten.unsqueeze.default, slots, 1), share)
        rows = build(aten.add.Tensor, starts, build.positions(share, self.device))
        return build(aten.reshape.default, rows, [shape(slots)[0] * share])

    def _take(self, batch: Node, slots: Node) -> Node:
        axis = self.owners.batch_axis[batch]
        rows = self._rows(slots, axes.share_of(shape(batch)[axis], self.slots))
        return self.build(aten.index_select.default, self._stand_in(batch), axis, rows)

    def _whole(self, node: Node) -> Node:
        if node not in self.whole and node in self.short and node in self.owners.batch_axis:
            taken = self._take(node, self.build.positions(sympy.Integer(self.slots), self.device))
            self.whole[node] = self.build(aten.reshape.default, taken, shape(node))
        return self.whole.get(node, node)

    def _arguments(self, node: Any, links: dict[Node, Any], slot: int | None) -> Any:
        maps = tree_leaves(node.args[0]) if name_of(node) in axes.ROI_OPS else []
        is_cut = bool(maps) and all(
            each in self.short and self.owners.batch_axis.get(each) == 0 and shape(each)[0] == self.slots
            for each in maps
        )

        def given(each: Node) -> Node:
            if is_cut and each in maps:
                return self.short[each][0]
            new = self._cut(each, links[each], slot) if each in links else self._whole(each)
            return self._within_the_batch(new) if is_cut and each is node.args[1] else new

        return map_arg((node.args, node.kwargs), given)

    def _within_the_batch(self, rois: Node) -> Node:
        """Those of a slot with no image, if it has any, are taken from the last image."""
        build, index = self.build, self.build(aten.slice.Tensor, rois, 1, 0, 1)
        moved = build(aten.minimum.default, index, build.scalar(self.count - 1, value_of(rois).dtype, self.device))
        index = build.where(build(aten.lt.Scalar, index, self.slots), moved, index)
        return build(aten.cat.default, [index, build(aten.slice.Tensor, rois, 1, 1)], 1)

    def _shorten(self, node: Any, axis: int, links: dict[Node, Any], slot: int | None) -> None:
        if node.target is operator.getitem and node.args[0] not in self.short:
            return
        args, kwargs = self._arguments(node, links, slot)
        if axes.is_reshape(node) or name_of(node) == "expand":
            target = node.target if name_of(node) == "expand" else aten.reshape.default
            self.short[node] = self.build(target, args[0], self._shape(node, axis, slot)), axis
        else:
            self.short[node] = self.build(node.target, *args, **kwargs), axis

    def _joined(self, node: Any) -> Node:
        axis, parts = self.owners.batch_axis[node], []
        share = axes.share_of(shape(node)[axis], self.slots)
        for slot, part in enumerate(node.args[0]):
            sizes, is_cut = shape(node), part in self.short
            sizes[axis] = share * (self.present[slot] if is_cut else 1)
            parts.append(self.build(aten.reshape.default, self._stand_in(part), sizes))
        return self._first(self.build(aten.cat.default, parts, axis), axis, share * self.count)

    def _pick(self, node: Node, slot: int, axis: int | None) -> None:
        length = 1 if axis is None else self.present[slot]
        slots = self.build(aten.full.default, [length], slot, dtype=torch.int64, device=self.device)
        taken = self._take(self.owners.picks[node], slots)
        if axis is None:
            self.whole[node] = self.build(aten.reshape.default, taken, shape(node))
        else:
            self.short[node] = self.build(aten.reshape.default, taken, self._shape(node, axis, slot)), axis
