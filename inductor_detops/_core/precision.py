"""The dtypes that the ops take, and the one that they compute in."""

from typing import Any

import torch

HALF = (torch.float16, torch.bfloat16)
FLOATING = (*HALF, torch.float32, torch.float64)


def compute_dtype(*tensors: Any) -> torch.dtype:
    """For tensors, real or fake, and for Inductor's nodes."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor
