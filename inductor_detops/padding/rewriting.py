"""The walk through a graph. Each node behind a count gets a twin, or else the host reads the counts in front of it."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._compat.dispatcher import OpOverload
from .._compat.inductor import custom_lowering
from .._compat.pytree import tree_leaves
from .._compat.shapes import bound_symbols, expression, holds_statically, on_fakes, typical_value
from ..passes.nodes import arguments_of, value_of
from . import detection, moving, rowwise  # noqa: F401 (they register their rules)
from .aliases import visible_views
from .builder import Builder, NotPadded, aten, shape_of
from .counts import Counts
from .twins import COSTLY, RULES, Twins, size_given

_NUMBERS = (torch.SymInt, torch.SymBool, torch.SymFloat, int, bool, float)
_ASSERTIONS = (
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range_for_size.default,
)
_MOST_ELEMENTS = 2**25  # Of a twin, for each count in its size. Mask R-CNN's largest has 20 million for each image.


def is_source(node: Any) -> bool:
    """Whether the size of its result is a count that can stay on the device."""
    if node.target is aten.index.Tensor:
        return any(index and value_of(index).dtype in (torch.bool, torch.uint8) for index in node.args[1])
    return node.target is aten.nonzero.default or node.target in detection.SUPPRESSIONS


def _sizes_in(node: Node) -> list[sympy.Expr]:
    values = tree_leaves(node.meta.get("val"))
    sizes = (size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value]))
    return [expression(size) for size in sizes if isinstance(size, torch.SymInt | int)]


class Rewriter:
    """``on_wait`` hears of each node that needs a count on the host, and why. It may raise."""

    def __init__(
        self, module: GraphModule, device: torch.device, on_wait: Callable[[Node, str], None], *, for_inductor: bool
    ) -> None:
        self.module, self.on_wait, self.build = module, on_wait, Builder(for_inductor=for_inductor)
        tensors = [value for node in module.graph.nodes if isinstance(value := node.meta.get("val"), torch.Tensor)]
        self.fake_mode = next(tensor.fake_mode for tensor in tensors if hasattr(tensor, "fake_mode"))
        self.counts = Counts(self.build, self.fake_mode.shape_env, device)
        self.twins = Twins(self.counts)
        self._cuts: dict[Node, Any] = {}
        self._views = visible_views(module.graph) if for_inductor else set()
        # An assertion can tie these to other sizes, and their bounds would not be tied alike.
        self._asserted: set[sympy.Symbol] = set()
        self._others: set[sympy.Symbol] = set()
        self._largest = 0  # The elements of the largest tensor so far whose size is no count.

    def run(self, finish: Callable[[Node], None] | None = None) -> None:
        """``finish`` replaces the twins among the graph's results. Without it they are cut to size."""
        graph = self.module.graph
        nodes, done = list(graph.nodes), []
        with on_fakes(self.fake_mode):
            for node in nodes:
                self.build.place = node
                if node.op == "output" and finish:
                    finish(node)
                elif self._visit(node):
                    done.append(node)
        for node in reversed(done):
            graph.erase_node(node)
        graph.eliminate_dead_code()
        self.module.recompile()

    def is_open(self, node: Node) -> bool:
        """Whether its number of rows comes from an op that has no padded form, such as ``unique``."""
        return any(size.free_symbols & self._others for size in _sizes_in(node))

    def _is_deferred(self, node: Node) -> bool:
        return node in self.twins.of or node in self.twins.numbers

    def _has_counts(self, node: Node) -> bool:
        return any(map(self.counts.within, _sizes_in(node)))

    def _counts_behind(self, node: Node) -> set[sympy.Symbol]:
        """Those in the sizes of its inputs, or in the numbers from which its inputs are computed."""
        found: set[sympy.Symbol] = set()
        for each in filter(self._is_deferred, node.all_input_nodes):
            found.update(*(self.counts.within(size.xreplace(self.counts.aliases)) for size in _sizes_in(each)))
            if each in self.twins.numbers and not isinstance(each.target, OpOverload):
                found |= self._counts_behind(each)
        return found

    def _visit(self, node: Node) -> bool:
        """Whether the node can go."""
        value = node.meta.get("val")
        starts = is_source(node) and value_of(node).device == self.counts.device
        if starts or any(map(self._is_deferred, node.all_input_nodes)):
            try:
                self._defer(node)
                return True
            except NotPadded as refusal:
                self._keep(node, str(refusal))
        if not self._has_counts(node):
            self.build.learn_sizes(node)
            if node.target is not aten._local_scalar_dense.default and node.target is not aten.slice.Tensor:
                self._others |= bound_symbols(self.counts.shape_env, node)
            if isinstance(value, torch.Tensor):
                self._largest = max(self._largest, typical_value(value.numel()))
        return False

    def _defer(self, node: Any) -> None:
        if node.op == "output":
            raise NotPadded("the caller gets it")
        if any(self._has_counts(each) and not self._is_deferred(each) for each in node.all_input_nodes):
            raise NotPadded("one of its inputs is cut to size already")
        is_op = isinstance(node.target, OpOverload)
        if node.target in _ASSERTIONS:
            if not self._always_holds(node):
                self._asserted.update(self._counts_behind(node))
                raise NotPadded("it checks a count")
        elif isinstance(node.meta.get("val"), _NUMBERS) and (
            not is_op or node.target in (aten.sym_size.int, aten.sym_numel.default)
        ):
            self.twins.numbers.add(node)
        else:
            self.twins.of[node] = self._twin(node, is_op)

    def _twin(self, node: Any, is_op: bool) -> Any:
        rule = RULES.get(node.target)
        if not rule and is_op and torch.Tag.pointwise in node.target.tags and not node.is_impure():
            rule = rowwise.elementwise
        if not rule:
            raise NotPadded("it has no padded form")
        if node in self._views:
            raise NotPadded("it must share memory with another tensor")
        if self._asserted and self._asserted & self._counts_behind(node):
            raise NotPadded("its count has been checked")
        if self.build.for_inductor and custom_lowering(node.target):
            raise NotPadded("it has a lowering of your own")
        known = dict(self.counts.symbols), dict(self.counts.aliases)
        try:
            twin = rule(self.twins, node)
            self._check(node, twin)
        except (NotPadded, RuntimeError) as refusal:  # An op can refuse bounds where it takes the sizes themselves.
            self.counts.symbols, self.counts.aliases = known
            raise NotPadded(str(refusal).partition("\n")[0]) from None
        return twin

    def _check(self, node: Node, twin: Any) -> None:
        counts = self.counts
        for own, padded in zip(tree_leaves(value_of(node)), tree_leaves(twin), strict=True):
            sizes = list(map(expression, own.shape))
            pairs = zip(map(counts.bound, sizes), shape_of(padded), strict=False)
            fits = own.dim() == value_of(padded).dim() and all(
                holds_statically(counts.shape_env, sympy.Eq(*pair)) for pair in pairs
            )
            if not fits or own.dtype != value_of(padded).dtype or own.device != counts.device:
                raise NotPadded("its padded form has another shape, dtype or device")
            varying = [size for size in sizes if counts.within(size)]
            if len(varying) > 1:
                raise NotPadded("two of its sizes depend on data")
            if self.build.for_inductor and varying:
                if node.target in COSTLY and not counts.is_capped(varying[0]):
                    raise NotPadded("the model sets no limit to its rows")
                most = max(_MOST_ELEMENTS * len(counts.within(varying[0])), 4 * self._largest)
                if math.prod(map(typical_value, value_of(padded).shape)) > most:
                    raise NotPadded("its padding would take too much memory")

    def _always_holds(self, assertion: Any) -> bool:
        given, at_most = arguments_of(assertion), self.counts.at_most
        if assertion.target is aten._assert_tensor_metadata.default:
            return given["size"] is None and given["stride"] is None
        if assertion.target is not aten._assert_scalar.default:
            size = size_given(given["size"])
            return at_most(given["min"] or 0, size) and (given["max"] is None or at_most(size, given["max"]))
        comparison = assertion.args[0]
        if comparison.target not in (operator.le, operator.ge, operator.lt, operator.gt, operator.eq):
            return False
        if not all(isinstance(value_of(each), torch.SymInt | int) for each in comparison.all_input_nodes):
            return False
        small, large = map(size_given, comparison.args[:: -1 if comparison.target in (operator.ge, operator.gt) else 1])
        if comparison.target is operator.eq:
            return at_most(small, large) and at_most(large, small)
        return at_most(small + int(comparison.target in (operator.lt, operator.gt)), large)

    def _keep(self, node: Node, reason: str) -> None:
        read = len(self.build.sizes.keys() & {*self.counts.symbols, *self.counts.aliases})
        for each in filter(self._is_deferred, node.all_input_nodes):
            node.replace_input_with(each, self._cut(each))
        self._read(_sizes_in(node))
        if len(self.build.sizes.keys() & {*self.counts.symbols, *self.counts.aliases}) > read or is_source(node):
            self.on_wait(node, reason)

    def _read(self, sizes: list[sympy.Expr]) -> None:
        """Binds each count to the symbol that it had, so that the nodes which stay need no change."""
        for symbol in (symbol for size in sizes for symbol in self.counts.within(size)):
            if symbol not in self.build.sizes:
                value = self.counts.shape_env.create_symintnode(symbol, hint=None)
                read = self.build.add(value, aten._local_scalar_dense.default, self.counts.tensor(symbol))
                read.meta["unbacked_bindings"] = {symbol: ()}
                self.build.sizes[symbol] = read

    def _cut(self, node: Any) -> Any:
        """What stands for the node where the graph stays as it was."""
        if node in self._cuts or not self._is_deferred(node):
            return self._cuts.get(node, node)
        if node in self.twins.of:
            self._read(_sizes_in(node))
            cut, axis = self.twins[node], self.twins.axis(node)
            if axis is not None:
                # A copy, which the next replay of a CUDA graph does not overwrite.
                cut = self.build.take(cut, axis, self.build.positions(shape_of(node)[axis], self.counts.device))
        elif isinstance(node.target, OpOverload):
            self._read(_sizes_in(node))
            cut = self.build.size(size_given(node))
        else:
            cut = self.build.add(value_of(node), node.target, *map_arg(node.args, self._cut))
        return self._cuts.setdefault(node, cut)
