"""Questions about symbolic sizes that add no guard, and sizes that have to be read from a tensor."""

import contextlib
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.experimental.symbolic_shapes import has_static_value as is_static
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known
from torch.utils._sympy.functions import FloorDiv, Max, Min
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from . import size_hints

DependsOnData = symbolic_shapes.GuardOnDataDependentSymNode
has_example_value = getattr(symbolic_shapes, "has_guarding_hint", None) or symbolic_shapes.has_hint  # type: ignore[attr-defined]
typical_value = getattr(symbolic_shapes, "optimization_hint", size_hints.optimization_hint)
set_typical_value = getattr(torch._dynamo, "override_optimization_hint", size_hints.override_optimization_hint)


def as_size(value: torch.Tensor, typical: int) -> int:
    """The positive integer in ``value`` as an unbacked size, which takes no guard. Code is tuned for ``typical``."""
    size = value.item()
    torch._check(size >= 1)
    set_typical_value(size, typical)
    return size  # type: ignore[return-value]


def smaller(first: int, second: int) -> int:
    """``min`` with no guard. Dynamo in torch 2.11 refuses ``sym_min`` of two plain numbers."""
    if is_static(first) and is_static(second):
        return min(symbolic_shapes.guard_scalar(first), symbolic_shapes.guard_scalar(second))  # type: ignore[return-value]
    return torch.sym_min(first, second)  # type: ignore[return-value]


def without_max_one(size: sympy.Expr | int) -> sympy.Expr:
    """The expression with each ``Max(1, n)`` replaced by ``n``."""
    return sympy.sympify(size).replace(Max, lambda *args: Max(*(arg for arg in args if arg != 1)))


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)


def alias_of(size: torch.SymInt) -> tuple[torch.SymInt, Any]:
    """A new symbol of which only the range of ``size`` is known, and that range.

    It is not named as an unbacked one, since loading a program takes the first node with such a symbol for its source.
    """
    shape_env: Any = size.node.shape_env
    symbol = next(sympy.numbered_symbols("size", exclude=shape_env.var_to_range, integer=True))
    bounds = shape_env.var_to_range[symbol] = shape_env.bound_sympy(size.node.expr) & ValueRanges(0, int_oo)
    return torch.SymInt(SymNode(symbol, shape_env, int, None)), bounds


def holds_statically(shape_env: ShapeEnv, condition: Any) -> bool:
    return shape_env._maybe_evaluate_static(sympy.sympify(condition)) is sympy.true


def bound_symbols(shape_env: ShapeEnv, node: torch.fx.Node) -> set[sympy.Symbol]:
    """The unbacked sizes that come from this node."""
    return set(symbolic_shapes.resolve_unbacked_bindings(shape_env, node.meta.get("unbacked_bindings")) or ())


@contextlib.contextmanager
def on_fakes(fake_mode: Any) -> Iterator[None]:
    """For calling ops on the fake values of a graph that has been traced."""
    ignoring = fake_mode.shape_env.ignore_fresh_unbacked_symbols()
    with fake_mode, ignoring, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield
