"""Values that Inductor computes once and keeps in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor


def stored(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Inductor stores a stack. Otherwise it works a cheap value out again for each element that it is broadcast to."""
    stack = torch.stack(list(tensors))
    return [stack[index] for index in range(len(tensors))]
