"""What keeps a decomposition's rounding the reference's, and the way back to the dtype of its result."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def round_down_to_float32(value: float) -> float:
    """The fp32 threshold that decides as the reference's double does, on devices without fp64 too."""
    if not math.isfinite(value):
        return value
    spacing = 2.0 ** (max(math.frexp(value)[1], -125) - 24)
    return math.floor(value / spacing) * spacing


def as_result(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor that is no view of another, as the fake kernels promise."""
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices, or of two batches of them, which an enclosing autocast does not narrow."""
    with _without_autocast(left.device.type):
        return torch.mm(left, right) if left.dim() == 2 else torch.bmm(left, right)


def _without_autocast(device_type: str) -> AbstractContextManager[Any]:
    # Entering the context when there is no need would leave a wrapper in an exported graph.
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()
