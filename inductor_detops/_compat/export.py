"""Private names of ``torch.export`` and AOTInductor."""

import sys

import torch
from torch import Tensor

__all__ = ["assert_dtype", "is_building_a_package"]


def assert_dtype(tensor: Tensor) -> None:
    """Has the program that is being traced refuse any other dtype here."""
    torch.ops.aten._assert_tensor_metadata(tensor, dtype=tensor.dtype)


def is_building_a_package() -> bool:
    virtualized = sys.modules.get("torch._inductor.virtualized")  # Importing Inductor takes seconds.
    return virtualized is not None and virtualized.V.aot_compilation is True
