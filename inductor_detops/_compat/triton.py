"""Inductor's node for a hand-written Triton kernel, and where its caches live."""

import importlib.util
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import ir
from torch._inductor.dependencies import ReadWrites, StarDep
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.utils._filelock import FileLock
from torch.utils._ordered_set import OrderedSet

from ..registry import Registry

__all__ = ["FileLock", "add_triton_call", "cache_directory", "is_triton_installed", "replace_by_tracing"]

_declaring = threading.Lock()


def is_triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def cache_directory() -> Path:
    return Path(cache_dir())


def add_triton_call(
    kernel: Any, programs: Any, arguments: dict[str, Any], writes: Collection[str], options: dict[str, Any]
) -> None:
    """Adds a launch that mutates exactly the tensors named in ``writes``.

    Inductor would infer those from the kernel's IR. It counts every pointer as written that a helper was given on the
    way to a store's address, so a kernel that scatters by its RoIs would be taken to overwrite them.
    """
    tensors = [name for name, value in arguments.items() if isinstance(value, ir.TensorBox)]
    declared = ReadWrites(OrderedSet(map(StarDep, tensors)), OrderedSet(map(StarDep, writes)), OrderedSet())
    accesses = triton_kernel_wrap.TensorAccesses(declared, can_fuse_epilogue=False)
    with _declaring:
        infer, registry = triton_kernel_wrap.identify_accessed_tensors, Registry()
        registry.set_attr(
            triton_kernel_wrap,
            "identify_accessed_tensors",
            lambda asked, *rest: accesses if asked is kernel else infer(asked, *rest),
        )
        try:
            ir.UserDefinedTritonKernel(
                kernel_idx=triton_kernel_wrap.kernel_side_table.add_kernel(kernel),
                grid=[(programs, 1, 1)],
                tma_descriptor_metadata={},
                kernel_args={**arguments, **options},
                launch_kwargs=tuple(options),
            )
        finally:
            registry.undo()


def replace_by_tracing(node: torch.fx.Node, function: Any) -> None:
    """Puts what ``function`` does with the node's arguments in its place, decomposed as Inductor needs."""
    inputs = node.all_input_nodes

    def traced(*values: Any) -> Any:
        return function(*torch.fx.node.map_arg(node.args, dict(zip(inputs, values, strict=True)).__getitem__))

    match = CallFunctionVarArgs(node.target).match(node)
    assert isinstance(match, Match)
    match.replace_by_example(traced, inputs)
