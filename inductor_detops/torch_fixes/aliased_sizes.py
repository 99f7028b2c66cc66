"""Inductor cannot rename a data-dependent size that is already known to equal another.

When a training graph selects twice by equal masks, the two sizes are merged, and renaming the merged one fails an
assertion, "u6 -> u0". The fix renames it, and then states the equality again for the new name. Fixes are made in the
order of their names, so this lies beneath ``merged_sizes``.
"""

from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from .fix import Registry, fix


@fix(probe=lambda: not hasattr(ShapeEnv, "_unify_unbacked_aliases"))
def apply(registry: Registry) -> None:
    registry.wrap(ShapeEnv, "_rename_unbacked_to", _keeping_the_equality)


def _keeping_the_equality(stock: Any, env: ShapeEnv, old: sympy.Symbol, new: sympy.Symbol) -> None:
    equal = env.replacements.get(old)
    if equal is None or not free_unbacked_symbols(equal):
        return stock(env, old, new)
    del env.replacements[old]
    stock(env, old, new)
    name, value = env.replace(new), env.replace(equal)
    if name != value and name.is_Symbol:
        env._set_replacement(name, value, "rename_unbacked_to_dest")
