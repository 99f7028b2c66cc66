"""Keeps the message of an assertion on a data-dependent number, in an exported program and in a package.

The fault: export and Inductor each derive assertions of their own from the number's range, and put them first. So the
error is "Expected u3 <= 0" where the graph had said which argument is wrong.
"""

import functools
import json
import operator
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, resolve_unbacked_bindings

from ..registry import Registry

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


def install(registry: Registry) -> None:
    stock = ir.AssertScalar.codegen

    @functools.wraps(stock)
    def codegen(assertion: Any, wrapper: Any) -> None:
        if V.graph.aot_mode and V.graph.cpp_wrapper and (message := _message_about(assertion.scalar)):
            condition = wrapper.codegen_cpp_sizevar(assertion.scalar, simplify=False)
            text = json.dumps(message, ensure_ascii=False)
            wrapper.writeline(f"if (!({condition})) {{ throw std::runtime_error({text}); }}")
        else:
            stock(assertion, wrapper)

    registry.set_attr(ir.AssertScalar, "codegen", codegen)


def _message_about(condition: Any) -> str | None:
    for number, message in _own_messages(cast(Graph, V.graph.module.graph)).items():
        bound = resolve_unbacked_bindings(V.graph.sizevars.shape_env, number.meta.get("unbacked_bindings"))
        if bound and set(bound) == set(free_unbacked_symbols(condition)):
            return message
    return None
