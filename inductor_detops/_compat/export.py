"""Private names of ``torch.export`` and AOTInductor."""

import re
import sys

import torch
from torch import Tensor, nn

__all__ = ["assert_dtype", "is_building_a_package", "size_conditions", "without_compile"]


def assert_dtype(tensor: Tensor) -> None:
    """Has the program that is being traced refuse any other dtype here."""
    torch.ops.aten._assert_tensor_metadata(tensor, dtype=tensor.dtype)


def size_conditions(program: torch.export.ExportedProgram) -> list[str]:
    """What tracing assumed of the inputs' sizes beyond their ranges. Only the program's own module checks that."""
    return [re.sub(r"L\['(\w+)'\]", r"\1", condition) for condition in program._guards_code]


def without_compile(model: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` was given, if this is its result."""
    return getattr(model, "_orig_mod", model)


def is_building_a_package() -> bool:
    virtualized = sys.modules.get("torch._inductor.virtualized")  # Importing Inductor takes seconds.
    return virtualized is not None and virtualized.V.aot_compilation is True
