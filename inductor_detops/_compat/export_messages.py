"""Keeps the message of an assertion on a data-dependent number in an AOTInductor package.

The fault: Inductor derives its assertions from the symbols' ranges again, and words them itself, so a package says
"Expected u3 <= 0" where the program said which argument is wrong.
"""

import functools
import json
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, resolve_unbacked_bindings

from ..registry import Registry

_AUTOMATIC = "Runtime assertion failed"


def install(registry: Registry) -> None:
    stock = ir.AssertScalar.codegen

    @functools.wraps(stock)
    def codegen(assertion: Any, wrapper: Any) -> None:
        if V.graph.aot_mode and V.graph.cpp_wrapper and (message := _message_about(assertion.scalar)):
            condition = wrapper.codegen_cpp_sizevar(assertion.scalar, simplify=False)
            text = json.dumps(f"{message} (Expected {assertion.scalar}.)", ensure_ascii=False)
            wrapper.writeline(f"if (!({condition})) {{ throw std::runtime_error({text}); }}")
        else:
            stock(assertion, wrapper)

    registry.set_attr(ir.AssertScalar, "codegen", codegen)


def _message_about(condition: Any) -> str | None:
    """The message of the graph's own assertion on just the symbols of ``condition``."""
    for node in V.graph.module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        asserted, message = node.args
        if isinstance(asserted, torch.fx.Node) and not message.startswith(_AUTOMATIC):
            symbols = {symbol for operand in asserted.all_input_nodes for symbol in _bound_by(operand)}
            if symbols and symbols == set(free_unbacked_symbols(condition)):
                return message
    return None


def _bound_by(node: torch.fx.Node) -> Any:
    return resolve_unbacked_bindings(V.graph.sizevars.shape_env, node.meta.get("unbacked_bindings")) or ()
