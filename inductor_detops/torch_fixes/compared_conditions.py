"""Inductor fails when it brings up to date a graph that reads a boolean out of a tensor and asserts it.

It asks sympy whether the old and the new condition are equal, as if they were numbers.
"""

from typing import Any

import torch
from torch._inductor import fx_utils

from .fix import Registry, fix

_NAME = "_is_fake_tensor_same"


@fix(until="2.15", probe=lambda: hasattr(fx_utils, _NAME))
def apply(registry: Registry) -> None:
    registry.wrap(fx_utils, _NAME, _or_the_same_condition)


def _or_the_same_condition(stock: Any, new: Any, old: Any, *args: Any, **kwargs: Any) -> bool:
    if isinstance(new, torch.SymBool) and isinstance(old, torch.SymBool):
        return bool(new.node.expr == old.node.expr)
    return stock(new, old, *args, **kwargs)
