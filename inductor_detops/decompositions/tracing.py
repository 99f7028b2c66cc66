"""Control flow that works both on real tensors and under a tracer."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def is_traced(tensor: Tensor) -> bool:
    """Whether Python must not read the values of ``tensor``. Fake and functional tensors are subclasses."""
    return torch.compiler.is_compiling() or type(tensor) is not Tensor or get_proxy_mode() is not None


def while_loop(
    condition: Callable[..., Tensor],
    step: Callable[..., tuple[Tensor, ...]],
    state: tuple[Tensor, ...],
    constants: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """Replace ``state`` by ``step(*state, *constants)`` for as long as ``condition(*state, *constants)`` holds.

    The two functions may close over no tensor and no symbolic size, and ``step`` may return none of its arguments.
    """
    if is_traced(state[0]):
        # torch.while_loop would start Dynamo to find the closures, which cannot be done from inside a decomposition.
        return torch.ops.higher_order.while_loop(condition, step, state, constants)
    while condition(*state, *constants):
        state = step(*state, *constants)
    return state
