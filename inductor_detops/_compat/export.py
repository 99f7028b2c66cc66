"""Private names of ``torch.export`` and AOTInductor."""

import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, treespec_loads


def assert_dtype(tensor: Tensor) -> None:
    """Has the program that is being traced refuse any other dtype here."""
    torch.ops.aten._assert_tensor_metadata(tensor, dtype=tensor.dtype)


def size_conditions(program: torch.export.ExportedProgram) -> list[str]:
    """What tracing assumed of the inputs' sizes beyond their ranges. Only the program's own module checks that."""
    return [re.sub(r"L\['(\w+)'\]", r"\1", condition) for condition in program._guards_code]


def copy_size_conditions(source: torch.export.ExportedProgram, target: torch.export.ExportedProgram) -> None:
    target._guards_code = list(source._guards_code)


def is_building_a_package() -> bool:
    virtualized = sys.modules.get("torch._inductor.virtualized")  # Importing Inductor takes seconds.
    return virtualized is not None and virtualized.V.aot_compilation is True


def call_spec_of(package: Any) -> list[TreeSpec]:
    """As ``ExportedProgram.call_spec``, for a loaded AOTInductor package."""
    return [treespec_loads(text) for text in package.loader.get_call_spec()]
