"""The pointwise ops after a convolution that a kernel can do before it writes the result.

First come additions and multiplications by channel, and then a residual and an activation in either order. The run ends
at a value that something else reads, so a training graph keeps what its backward needs.
"""

from dataclasses import dataclass, field

import torch
from torch.fx import Node

from .._core.precision import HALF
from ..passes.nodes import CAST, only_user, same_shape, value_of
from .activations import Activation
from .norms import ADD, MUL, SUB, Steps

aten = torch.ops.aten
_DTYPES = (torch.float32, *HALF)
_REARRANGE = (aten.reshape.default, aten.squeeze.dims, aten.permute.default, aten.clone.default)


@dataclass
class Epilogue:
    last: Node
    steps: Steps = field(default_factory=list)
    residual: Node | None = None
    adds_late: bool = False
    activation: Activation | None = None


def find_epilogue(
    convolution: Node, bias: Node | None, activations: dict[Node, Activation], *, takes_residual: bool = True
) -> Epilogue:
    found = Epilogue(convolution, [(ADD, bias)] if bias else [])
    filters = value_of(convolution).shape[1]
    by_filter = (1, filters, 1, 1), (filters, 1, 1)
    while True:
        if not found.activation and found.last in activations:
            found.activation = activations[found.last]
            found.last = found.activation.result
            continue
        user = _pointwise_user(found.last)
        other = user and _other_operand(user, found.last)
        is_open = not found.residual and not found.activation
        if user is None or not (other or user.target is CAST):
            return found
        if other and is_open and any(same_shape(value_of(other).shape, shape) for shape in by_filter):
            found.steps.append((user.target, other))
        elif (
            other
            and takes_residual
            and not found.residual
            and user.target is ADD
            and same_shape(value_of(other).shape, value_of(user).shape)
        ):
            found.residual, found.adds_late = other, found.activation is not None
        elif other:
            return found
        found.last = user


def take_later_activation(found: Epilogue, activations: dict[Node, Activation]) -> None:
    """Moves into the epilogue an activation that comes only after a change of shape, as a linear layer's does."""
    node = found.last
    while rearranged := only_user(node, *_REARRANGE):
        node = rearranged
    widened = _pointwise_user(node)
    source = widened if widened and widened.target is CAST else node
    if found.activation or source not in activations:
        return
    # The user may have widened the values to keep the activation's small differences, as for scores.
    narrowed = _pointwise_user(activations[source].result)
    result = narrowed if narrowed and narrowed.target is CAST else activations[source].result
    if value_of(found.last).dtype not in (torch.float32, value_of(result).dtype):
        return
    found.activation = activations[source]
    found.activation.result.replace_all_uses_with(source)


def _pointwise_user(node: Node) -> Node | None:
    """The one node that reads this one, if it keeps the shape and is of a dtype that the kernel writes."""
    if (user := only_user(node)) is None or user.kwargs:
        return None
    value = user.meta.get("val")
    fits = isinstance(value, torch.Tensor) and value.dtype in _DTYPES and same_shape(value.shape, value_of(node).shape)
    return user if fits else None


def _other_operand(user: Node, node: Node) -> Node | None:
    if user.target not in (ADD, MUL, SUB):
        return None
    first, second = user.args
    other = second if first is node else None if user.target is SUB else first
    usable = isinstance(other, Node) and other is not node and isinstance(value_of(other), torch.Tensor)
    return other if usable and value_of(other).dtype in _DTYPES else None  # type: ignore[return-value]
