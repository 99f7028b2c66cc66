"""Finds the activations that the kernel can end in, in the forms into which Inductor decomposes them."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from .._compat.inductor import CallFunction, KeywordArg

aten = torch.ops.aten

# In the order of `Activation` in kernels/activations.h.
Kind = enum.IntEnum("Kind", "none clamp leaky_relu hardsigmoid hardswish sigmoid silu gelu gelu_tanh", start=0)


@dataclass(frozen=True)
class Activation:
    kind: Kind
    parameters: list[float]
    result: Node


def _call(op: Any) -> Any:
    return lambda *args: CallFunction(op, *args)


_add, _mul, _div = _call(aten.add.Tensor), _call(aten.mul.Tensor), _call(aten.div.Tensor)
_at_least, _at_most = _call(aten.clamp_min.default), _call(aten.clamp_max.default)
_X, _A, _B = map(KeywordArg, "xab")


def _ramp() -> Any:
    return _at_most(_at_least(_add(_X, 3), 0), 6)


def _half_times_one_plus(value: Any) -> Any:
    return _mul(_mul(_X, 0.5), _add(value, 1))


_CUBIC = _mul(_add(_X, _mul(_mul(_mul(_X, _X), _X), 0.044715)), math.sqrt(2) * (2 / math.sqrt(math.pi)) * 0.5)
_FORMS = [
    (Kind.clamp, CallFunction(aten.relu.default, _X)),
    (Kind.clamp, _at_most(_at_least(_X, _A), _B)),
    (Kind.leaky_relu, CallFunction(aten.where.self, CallFunction(aten.gt.Scalar, _X, 0), _X, _mul(_X, _A))),
    (Kind.hardsigmoid, _div(_ramp(), 6)),
    (Kind.hardswish, _div(_mul(_X, _ramp()), 6)),
    (Kind.sigmoid, CallFunction(aten.sigmoid.default, _X)),
    (Kind.silu, _mul(_X, CallFunction(aten.sigmoid.default, _X))),
    (Kind.silu, _div(_X, _add(CallFunction(aten.exp.default, CallFunction(aten.neg.default, _X)), 1))),
    (Kind.gelu, _half_times_one_plus(CallFunction(aten.erf.default, _mul(_X, 0.70710678118654752440)))),
    (Kind.gelu_tanh, _half_times_one_plus(CallFunction(aten.tanh.default, _CUBIC))),
]


def find_activations(graph: Graph) -> dict[Node, Activation]:
    """For each value that nothing but an activation reads, that activation."""
    found = {}
    for kind, form in _FORMS:
        for node in graph.find_nodes(op="call_function", target=form.fns[0]):
            match: Any = form.match(node)
            if not match or any(step.kwargs for step in match.nodes):
                continue
            source, parameters = match.kwargs["x"], [match.kwargs.get("a", 0), match.kwargs.get("b", math.inf)]
            are_numbers = all(isinstance(value, int | float) for value in parameters)
            is_ordered = are_numbers and parameters[0] <= parameters[1]
            if is_ordered and isinstance(source, Node) and source.users.keys() <= set(match.nodes):
                found[source] = Activation(kind, list(map(float, parameters)), node)
    return found
