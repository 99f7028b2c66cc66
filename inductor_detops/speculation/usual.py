"""Which conditions are worth a guess, and their value on a usual image: a few of anything, and all of it finite.

The first image is not asked. It is often a blank one for warming up, and asking means running the model.
"""

import operator
from itertools import takewhile
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._compat.shapes import typical_value

_A_FEW, _ANY = 10, 2**31
_OF_A_VALUE = {"isfinite": True, "isnan": False, "isinf": False}
_UNCHANGED = {"item", "bool", "int", "long", "cpu", "flatten", "squeeze", "view", "reshape", "stack", "cat"}
_NEGATIONS = {"not", "invert", "logical_not", "bitwise_not"}
_JUNCTIONS = {"and": all, "logical_and": all, "or": any, "logical_or": any}
_ARITHMETIC = {"eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul"}


def usual(node: Any) -> Any:
    """The number or truth value, of each element, or None if it comes neither from counts nor from finiteness."""
    if not isinstance(node, Node):
        parts = {usual(part) for part in node} if isinstance(node, list | tuple) else {node}
        return parts.pop() if len(parts) == 1 and isinstance(next(iter(parts)), int | float) else None
    value = node.meta.get("example_value")
    if isinstance(value, torch.SymInt | torch.SymBool):
        return _substituted(value.node, node.graph)
    if not node.args:
        return None
    name = str(getattr(node.target, "__name__", node.target)).strip("_")
    if name in _OF_A_VALUE:
        return _OF_A_VALUE[name]
    if name in _ARITHMETIC or name in _JUNCTIONS:
        operands = list(takewhile(lambda operand: operand is not None, map(usual, node.args)))
        if len(operands) != 2:
            return None
        return _JUNCTIONS[name](operands) if name in _JUNCTIONS else getattr(operator, name)(*operands)
    if name in ("any", "all"):
        return usual(node.args[0]) in (None, True)
    if name == "count_nonzero" or (name == "sum" and _is_mask(node.args[0])):
        return 0 if usual(node.args[0]) is False else _A_FEW
    inner = usual(node.args[0]) if name in _UNCHANGED or name in _NEGATIONS else None
    return not inner if inner is not None and name in _NEGATIONS else inner


def _is_mask(node: Any) -> bool:
    return isinstance(node, Node) and getattr(node.meta.get("example_value"), "dtype", None) is torch.bool


def _most_survivors(node: Any) -> int:
    """0 unless these are the indices that an NMS keeps. In torch 2.11 a slice of them has a size of its own."""
    if node.target is operator.getitem and isinstance(rows := node.args[1], slice) and isinstance(rows.stop, int):
        return min(_most_survivors(node.args[0]), rows.stop) if rows == slice(rows.stop) and rows.stop > 0 else 0
    return _ANY if node.op == "call_function" and str(node.target).removesuffix(".default").endswith("nms") else 0


def _substituted(number: Any, graph: Graph) -> Any:
    read = {
        symbol: node.args[0]
        for node in graph.find_nodes(op="call_method", target="item")
        for symbol in node.meta.get("unbacked_bindings", ())
    }
    survivors = {
        symbol: most
        for node in graph.nodes
        if (most := _most_survivors(node))
        for symbol in node.meta.get("unbacked_bindings", ())
    }
    unbacked, values = free_unbacked_symbols(number.expr), {}
    for symbol in number.expr.free_symbols:
        bounds = number.shape_env.var_to_range[symbol]
        if symbol in read:
            values[symbol] = usual(read[symbol])
        elif symbol not in unbacked:
            values[symbol] = symbol.is_integer and typical_value(number.shape_env.create_symintnode(symbol, hint=None))
        elif symbol in survivors and isinstance(bounds.upper, sympy.Integer) and bounds.upper < _ANY:
            # No filter came before this NMS.
            values[symbol] = min(max(_A_FEW, bounds.upper // _A_FEW), bounds.upper, survivors[symbol])
        elif bounds.lower >= 0:  # A size.
            values[symbol] = min(max(_A_FEW, bounds.lower), bounds.upper)
        if values.get(symbol) is None or not symbol.is_integer:
            return None
    try:
        return number.pytype(number.expr.xreplace({name: sympy.Integer(int(value)) for name, value in values.items()}))
    except (ArithmeticError, TypeError):  # Such as a division by the difference of two counts.
        return None
