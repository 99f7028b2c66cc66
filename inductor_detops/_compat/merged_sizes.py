"""Keeps a data-dependent size defined when PyTorch finds that it equals another.

The fault: in a training graph, two equal masks are merged into one, and the selections by them then share one size.
The first selection is renamed to define the second's symbol, which is itself replaced by the first's. Nothing defines
that any more, and Inductor fails with "u0 not in {...}". RetinaNet's losses select by one mask twice.
"""

from collections.abc import Callable

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..registry import Registry

Rename = Callable[[ShapeEnv, sympy.Symbol, sympy.Symbol], None]


def install(registry: Registry) -> None:
    registry.set_attr(ShapeEnv, "_rename_unbacked_to", _keeping_the_survivor(ShapeEnv._rename_unbacked_to))


def _keeping_the_survivor(stock: Rename) -> Rename:
    def rename(self: ShapeEnv, old: sympy.Symbol, new: sympy.Symbol) -> None:
        earlier = self.unbacked_renamings.get(old)
        stock(self, old, new)
        if earlier is not None and self.replacements.get(new) == earlier:
            self.unbacked_renamings[old] = earlier

    return rename
