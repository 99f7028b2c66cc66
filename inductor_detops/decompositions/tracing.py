"""Control flow that works both on real tensors and under a tracer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def is_traced(tensor: Tensor) -> bool:
    """Whether Python must not read the values of ``tensor``. Fake and functional tensors are subclasses."""
    return torch.compiler.is_compiling() or type(tensor) is not Tensor or get_proxy_mode() is not None


def assert_all(valid: Tensor, message: str) -> None:
    """Has the graph that is being traced raise unless ``valid`` is true throughout."""
    # Inductor turns an assertion on a tensor into a throw inside a kernel, which under OpenMP ends the process.
    # One on a scalar runs between kernels. Export keeps the first call; Inductor emits the second.
    all_valid = (~valid).sum().item() == 0
    torch.ops.aten._assert_scalar(all_valid, message)
    torch._check(all_valid)


def while_loop(
    condition: Callable[..., Tensor],
    step: Callable[..., tuple[Tensor, ...]],
    state: tuple[Tensor, ...],
    constants: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """Replace ``state`` by ``step(*state, *constants)`` for as long as ``condition(*state, *constants)`` holds.

    The two functions may close over no tensor and no symbolic size, and ``step`` may return none of its arguments.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.higher_order.while_loop(condition, step, state, constants)
    if is_traced(state[0]):
        # torch.while_loop would start Dynamo to find the closures, which cannot be done from inside a decomposition.
        plain = _with_plain_sizes((*state, *constants))
        final = torch.ops.higher_order.while_loop(condition, step, plain[: len(state)], plain[len(state) :])
        return tuple(_resized(after, before.shape) for before, after in zip(state, final, strict=True))
    while condition(*state, *constants):
        state = step(*state, *constants)
    return state


def _with_plain_sizes(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The same tensors, with a new symbol for each size that is an expression.

    Inductor reads the symbols of a loop's body from the sizes of its inputs, and fails on one such as ``s0 * s1``.
    """
    symbols: dict[str, Any] = {}
    for tensor in tensors:
        for size in tensor.shape:
            name = str(size)
            if not name.isalnum() and name not in symbols:
                symbols[name] = torch.full((), size, dtype=torch.int64, device="cpu").item()
                torch._check(symbols[name] >= 0)
    return tuple(_resized(tensor, [symbols.get(str(size), size) for size in tensor.shape]) for tensor in tensors)


def _resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """``tensor`` with its sizes spelled as in ``shape``. Asserting that they are equal would merge the symbols."""
    for dim, size in enumerate(shape):
        if str(size) != str(tensor.shape[dim]):
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device))
    return tensor
