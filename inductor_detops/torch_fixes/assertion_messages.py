"""An assertion on a data-dependent number loses its message.

Export and Inductor each derive assertions of their own from the number's range, and put them first. So the error is
"Expected u3 <= 0" where the graph had said which argument is wrong.
"""

import json
import operator
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, resolve_unbacked_bindings

from .fix import Registry, fix

_AUTOMATIC = "Runtime assertion failed"


def _assertions(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each assertion that compares one number with a constant, and the node of that number."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        if isinstance(condition := node.args[0], Node) and len(condition.all_input_nodes) == 1:
            yield node, condition.all_input_nodes[0]


def _own_messages(graph: Graph) -> dict[Node, str]:
    """For each number that the graph's author asserts to have one value, the message. It fits any other value."""
    messages = {}
    for node, number in _assertions(graph):
        message = str(node.args[1])
        if node.all_input_nodes[0].target is operator.eq and message and not message.startswith(_AUTOMATIC):
            messages[number] = message
    return messages


def restore_messages(module: GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, GraphModule) and (messages := _own_messages(part.graph)):
            for node, number in _assertions(part.graph):
                node.update_arg(1, messages.get(number, node.args[1]))
            part.recompile()


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(ir.AssertScalar, "codegen", _codegen)


def _codegen(stock: Any, assertion: Any, wrapper: Any) -> None:
    message = _message_about(assertion.scalar)
    if message and V.graph.cpp_wrapper:
        condition = wrapper.codegen_cpp_sizevar(assertion.scalar, simplify=False)
        text = json.dumps(message, ensure_ascii=False)
        wrapper.writeline(f"if (!({condition})) {{ throw std::runtime_error({text}); }}")
    else:
        assertion.msg = message or assertion.msg
        stock(assertion, wrapper)


def _message_about(condition: Any) -> str | None:
    for number, message in _own_messages(cast(Graph, V.graph.module.graph)).items():
        bound = resolve_unbacked_bindings(V.graph.sizevars.shape_env, number.meta.get("unbacked_bindings"))
        if bound and set(bound) == set(free_unbacked_symbols(condition)):
            return message
    return None
