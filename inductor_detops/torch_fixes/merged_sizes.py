"""When two data-dependent sizes prove equal, Inductor loses the one that was replaced.

In a training graph, two equal masks are merged into one, and the selections by them then share one size.
The first selection is renamed to define the second's symbol, which is itself replaced by the first's. Nothing defines
that any more, and Inductor fails with "u0 not in {...}". RetinaNet's losses select by one mask twice.
"""

from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(ShapeEnv, "_rename_unbacked_to", _keeping_the_survivor)


def _keeping_the_survivor(stock: Any, env: ShapeEnv, old: sympy.Symbol, new: sympy.Symbol) -> None:
    earlier = env.unbacked_renamings.get(old)
    stock(env, old, new)
    if earlier is not None and env.replacements.get(new) == earlier:
        env.unbacked_renamings[old] = earlier
