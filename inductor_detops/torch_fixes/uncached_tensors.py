"""A graph that makes a tensor from sizes is left out of AOTAutograd's cache, and every detector on images of any size
has one.

Dynamo records ``torch.tensor`` of symbols as ``torch._refs.tensor``, which is missing from the functions that are known
to depend on their arguments alone.
"""

from typing import Any

import torch
from torch._functorch._aot_autograd import autograd_cache

from .fix import Registry, fix


@fix(until="2.15")
def apply(registry: Registry) -> None:
    registry.wrap(autograd_cache, "check_node_safe", _knowing_it)


def _knowing_it(stock: Any, node: torch.fx.Node) -> None:
    if node.target is not torch._refs.tensor:
        stock(node)
