"""Questions about symbolic sizes that add no guard, and sizes that have to be read from a tensor."""

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value as is_static
from torch.fx.experimental.symbolic_shapes import optimization_hint as typical_value
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known
from torch.utils._sympy.functions import Max


def as_size(value: torch.Tensor, typical: int) -> int:
    """The positive integer in ``value`` as an unbacked size, which takes no guard. Code is tuned for ``typical``."""
    size = value.item()
    torch._check(size >= 1)
    torch._dynamo.override_optimization_hint(size, typical)
    return size  # type: ignore[return-value]


def without_max_one(size: sympy.Expr | int) -> sympy.Expr:
    """The expression with each ``Max(1, n)`` replaced by ``n``."""
    return sympy.sympify(size).replace(Max, lambda *args: Max(*(arg for arg in args if arg != 1)))
