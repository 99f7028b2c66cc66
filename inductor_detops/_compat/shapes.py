"""Questions about symbolic sizes that add no guard, and sizes that have to be read from a tensor."""

import sympy
import torch
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import has_static_value as is_static
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known
from torch.utils._sympy.functions import Max

from . import size_hints

has_example_value = getattr(symbolic_shapes, "has_guarding_hint", None) or symbolic_shapes.has_hint  # type: ignore[attr-defined]
typical_value = getattr(symbolic_shapes, "optimization_hint", size_hints.optimization_hint)
_set_typical_value = getattr(torch._dynamo, "override_optimization_hint", size_hints.override_optimization_hint)


def as_size(value: torch.Tensor, typical: int) -> int:
    """The positive integer in ``value`` as an unbacked size, which takes no guard. Code is tuned for ``typical``."""
    size = value.item()
    torch._check(size >= 1)
    _set_typical_value(size, typical)
    return size  # type: ignore[return-value]


def smaller(first: int, second: int) -> int:
    """``min`` with no guard. Dynamo in torch 2.11 refuses ``sym_min`` of two plain numbers."""
    if is_static(first) and is_static(second):
        return min(symbolic_shapes.guard_scalar(first), symbolic_shapes.guard_scalar(second))  # type: ignore[return-value]
    return torch.sym_min(first, second)  # type: ignore[return-value]


def without_max_one(size: sympy.Expr | int) -> sympy.Expr:
    """The expression with each ``Max(1, n)`` replaced by ``n``."""
    return sympy.sympify(size).replace(Max, lambda *args: Max(*(arg for arg in args if arg != 1)))
