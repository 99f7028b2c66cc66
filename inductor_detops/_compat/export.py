"""Private names of ``torch.export`` and AOTInductor."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, treespec_loads

# That of `images` and `sizes` is one symbol, which a package checks too.
_ONE_BATCH_SIZE = r"(sizes|flat_args\[1\])\.size\(\)\[0\] == (images|flat_args\[0\])\.size\(\)\[0\]"


def assert_dtype(tensor: Tensor) -> None:
    """Has the program that is being traced refuse any other dtype here."""
    torch.ops.aten._assert_tensor_metadata(tensor, dtype=tensor.dtype)


def size_conditions(program: torch.export.ExportedProgram, *, of_a_batch: bool) -> list[str]:
    """What tracing assumed of the inputs' sizes beyond their ranges. Only the program's own module checks that."""
    conditions = (re.sub(r"L\['(\w+)'\]", r"\1", condition) for condition in program._guards_code)
    return [each for each in conditions if not (of_a_batch and re.fullmatch(_ONE_BATCH_SIZE, each))]


@contextlib.contextmanager
def without_partial_graph() -> Iterator[None]:
    """Export prints all that it has traced when it fails on a value that depends on data."""
    from torch.export import _trace

    vars(_trace)["print"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        vars(_trace).pop("print", None)


@contextlib.contextmanager
def keeping_traceable(program: torch.export.ExportedProgram) -> Iterator[None]:
    """The ONNX exporter leaves unclaimed symbols in a program's ``ShapeEnv``, on which its next tracing would fail."""
    try:
        yield
    finally:
        example = program.graph.find_nodes(op="placeholder")[-1].meta["val"]
        example.fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()


def copy_size_conditions(source: torch.export.ExportedProgram, target: torch.export.ExportedProgram) -> None:
    target._guards_code = list(source._guards_code)


def is_building_a_package() -> bool:
    virtualized = sys.modules.get("torch._inductor.virtualized")  # Importing Inductor takes seconds.
    return virtualized is not None and virtualized.V.aot_compilation is True


def call_spec_of(package: Any) -> list[TreeSpec]:
    """As ``ExportedProgram.call_spec``, for a loaded AOTInductor package."""
    return [treespec_loads(text) for text in package.loader.get_call_spec()]
