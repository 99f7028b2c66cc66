"""Reading and editing FX nodes in a way that suits Dynamo's graphs, export's and Inductor's."""

import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._compat.dispatcher import as_overload, bind_arguments
from .._compat.pytree import tree_leaves
from .._compat.shapes import is_known
from ..ops.definition import DEFINITIONS, OpDefinition

log = logging.getLogger(__package__)

CAST = torch.ops.prims.convert_element_type.default


def _value_key(node: Node) -> str:
    return "example_value" if "example_value" in node.meta else "val"


def value_of(node: Any) -> Any:
    """The fake result of a node."""
    return node.meta[_value_key(node)]


def has_value(node: Node) -> bool:
    return _value_key(node) in node.meta


def set_value(node: Node, value: Any) -> None:
    node.meta[_value_key(node)] = value
    node.meta.pop("tensor_meta", None)


def source_line(node: Node) -> str:
    """The place and the text of the line that made it, for a message."""
    return "\n".join(node.meta.get("stack_trace", "").strip().splitlines()[-2:])


def arguments_of(node: Any) -> dict[str, Any]:
    """By name and in the schema's order, with the defaults."""
    return bind_arguments(node.target, node.args, node.kwargs)


def only_user(node: Node, *targets: Any) -> Node | None:
    """The one node that reads this one. If there are ``targets``, it must call one of them."""
    user = next(iter(node.users)) if len(node.users) == 1 else None
    return user if user and (not targets or user.target in targets) else None


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether that is known without a guard."""
    return len(first) == len(second) and all(is_known(a == b) for a, b in zip(first, second, strict=True))


def add_call(like: Node, target: Callable[..., Any], *args: Any) -> Node:
    """A new node at the graph's insertion point, with its fake result and the source location of ``like``."""
    node = like.graph.call_function(target, args)
    node.meta.update({key: like.meta[key] for key in ("stack_trace", "nn_module_stack") if key in like.meta})
    node.meta[_value_key(like)] = target(*map_arg(args, value_of))
    return node


def replace(new: Node, old: Node, *feeding: Node) -> None:
    """Puts ``new`` in the place of ``old``, and erases the chain of nodes that only fed that, last one first."""
    old.replace_all_uses_with(new)
    for node in (old, *feeding):
        node.graph.erase_node(node)


def erase_if_unused(*nodes: Node) -> None:
    """Erases the nodes that nothing reads, and then the tensors that were computed for those alone."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not (node._erased or node.users or node.is_impure()):
            pending += (source for source in node.all_input_nodes if not source.meta.get("unbacked_bindings"))
            node.graph.erase_node(node)


@dataclass
class OpCall:
    """A call of an op that has a precision policy."""

    node: Node
    op: OpDefinition
    arguments: dict[str, Any]

    @property
    def device(self) -> torch.device:
        return value_of(self.tensors(self.op.policy.floating[0])[0]).device

    def tensors(self, argument: str) -> list[Node]:
        return tree_leaves(self.arguments[argument])

    def set_argument(self, argument: str, nodes: list[Node]) -> None:
        self.arguments[argument] = nodes if isinstance(self.arguments[argument], list | tuple) else nodes[0]
        self.node.args, self.node.kwargs = tuple(self.arguments.values()), {}

    def results_typed_by(self, argument: str) -> list[Node]:
        """The nodes that hold those results of the op which have this argument's dtype."""
        sources = self.op.policy.results
        if not isinstance(value_of(self.node), list | tuple):
            return [self.node] if sources == (argument,) else []
        picks = (user for user in self.node.users if user.target is operator.getitem)
        return [pick for pick in picks if sources[pick.args[1] if len(sources) > 1 else 0] == argument]  # type: ignore[index]

    def retype_results(self, argument: str, dtype: torch.dtype) -> None:
        value, sources = value_of(self.node), self.op.policy.results
        if isinstance(value, list | tuple):
            typed = zip(value, sources if len(sources) > 1 else sources * len(value), strict=True)
            set_value(self.node, type(value)(part.to(dtype) if source == argument else part for part, source in typed))
        for result in self.results_typed_by(argument):
            set_value(result, value_of(result).to(dtype))

    def log_cast(self, action: str, argument: str, source: torch.dtype, target: torch.dtype) -> None:
        cast = f"{source} -> {target}".replace("torch.", "")
        fields = {"detops_op": self.op.name, "detops_argument": argument, "detops_cast": cast, "detops_action": action}
        log.info("%s: %s the cast of %s, %s.", self.op.name, action, argument, cast, extra=fields)


def op_calls(module: GraphModule) -> Iterator[OpCall]:
    for node in list(module.graph.nodes):
        target = as_overload(node.target)
        op = target and DEFINITIONS.get(target.name())
        # A graph from torch.fx.symbolic_trace has no dtypes to go by. Its ops take any mix of them.
        if target and op and op.policy.floating and has_value(node):
            yield OpCall(node, op, bind_arguments(target, node.args, node.kwargs))


def override_for(call: OpCall, feature_dtypes: Any) -> torch.dtype | None:
    """The dtype that the settings give this op's features. A backward op follows its forward op."""
    return feature_dtypes.get(call.op.short_name.removesuffix("_backward"))
