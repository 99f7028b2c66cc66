"""Turns a run of additions and multiplications by channel into the kernel's five terms for each filter.

A bias and a batch norm, in eval mode or frozen, go to the kernel as the live parameters that they are, so nothing is
frozen and the graph computes nothing for them. Any other run is folded into a gain and a shift by the graph.
"""

from typing import Any

import torch
from torch.fx import Node

from .._core.precision import FLOATING
from ..passes.nodes import CAST, add_call, value_of

aten = torch.ops.aten
ADD, SUB, MUL = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor
Steps = list[tuple[Any, Node]]


def terms_by_filter(like: Node, steps: Steps, filters: int) -> tuple[list[Node | None], float]:
    """The bias, mean, variance, gain and shift, in fp32, and the variance's epsilon."""
    steps = [(op, _source(operand)) for op, operand in steps]
    bias = steps.pop(0)[1] if steps and steps[0][0] is ADD else None
    norm = _in_eval_mode(steps) or _frozen(steps)
    if not norm or any(term and value_of(term).numel() != filters for term in norm[:4]):
        norm = (None, None, *as_gain_and_shift(like, steps, filters), 0.0)
    return [term and _as_vector(like, term, filters) for term in (bias, *norm[:4])], norm[4]


def _source(node: Any) -> Any:
    """What the node is a view or a cast of. Every value here has one number for each filter, or is refused later."""
    while isinstance(node, Node) and node.target in (aten.unsqueeze.default, aten.reshape.default, CAST):
        if value_of(node.args[0]).dtype not in FLOATING:
            break
        node = node.args[0]
    return node


def _operands(node: Any, op: Any) -> list[Any]:
    """None for each, unless the node is that op."""
    fits = isinstance(node, Node) and node.target is op and not node.kwargs
    return [*map(_source, node.args), None][:2] if fits else [None, None]


def _variance_of(inverse_deviation: Any) -> tuple[Node, float] | None:
    scaled, factor = _operands(inverse_deviation, MUL)
    root, _ = _operands(scaled if factor == 1 else inverse_deviation, aten.reciprocal.default)
    total = _operands(root, aten.sqrt.default)[0] or _operands(inverse_deviation, aten.rsqrt.default)[0]
    variance, epsilon = _operands(total, ADD)
    return (variance, float(epsilon)) if isinstance(variance, Node) and isinstance(epsilon, int | float) else None


def _in_eval_mode(steps: Steps) -> tuple[Any, ...] | None:
    """``(x - mean) * rsqrt(variance + epsilon)``, and perhaps ``* gain + shift``."""
    ops, terms = [op for op, _ in steps], [operand for _, operand in steps] + [None] * 4
    spread = _variance_of(terms[1]) if ops in ([SUB, MUL], [SUB, MUL, MUL], [SUB, MUL, MUL, ADD]) else None
    return spread and (terms[0], spread[0], terms[2], terms[3], spread[1])


def _frozen(steps: Steps) -> tuple[Any, ...] | None:
    """``x * scale + (shift - mean * scale)``, where the scale is ``gain * rsqrt(variance + epsilon)``."""
    if [op for op, _ in steps] != [MUL, ADD]:
        return None
    (_, scale), (_, offset) = steps
    gain, inverse_deviation = _operands(scale, MUL)
    shift, product = _operands(offset, SUB)
    mean, factor = _operands(product, MUL)
    spread = _variance_of(inverse_deviation)
    fits = factor is scale and all(isinstance(term, Node) for term in (mean, gain, shift))
    return (mean, spread[0], gain, shift, spread[1]) if spread and fits else None


def _as_vector(like: Node, term: Node, filters: int) -> Node:
    if value_of(term).dim() != 1:
        term = add_call(like, aten.reshape.default, term, [filters])
    return term if value_of(term).dtype == torch.float32 else add_call(like, CAST, term, torch.float32)


def as_gain_and_shift(like: Node, steps: Steps, filters: int) -> tuple[Node | None, Node | None]:
    """The gain and shift, in fp32, that do what the steps do one after another."""
    gain = shift = None
    for op, operand in steps:
        operand = _as_vector(like, _source(operand), filters)
        if op is MUL:
            gain = add_call(like, op, gain, operand) if gain else operand
            shift = shift and add_call(like, op, shift, operand)
        elif shift:
            shift = add_call(like, op, shift, operand)
        else:
            shift = operand if op is ADD else add_call(like, aten.neg.default, operand)
    return gain, shift
