"""Questions about symbolic sizes that add no guard."""

import sympy
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known
from torch.utils._sympy.functions import Max

__all__ = ["is_known", "without_max_one"]


def without_max_one(size: sympy.Expr | int) -> sympy.Expr:
    """The expression with each ``Max(1, n)`` replaced by ``n``."""
    return sympy.sympify(size).replace(Max, lambda *args: Max(*(arg for arg in args if arg != 1)))
