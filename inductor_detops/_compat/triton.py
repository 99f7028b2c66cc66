"""Inductor's node for a hand-written Triton kernel."""

import inspect
import re
import threading
from collections.abc import Collection
from typing import Any
from unittest import mock

import triton
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import ir
from torch._inductor.dependencies import ReadWrites, StarDep
from torch.utils._ordered_set import OrderedSet

_declaring = threading.Lock()


class _UnfusedKernel(ir.UserDefinedTritonKernel):
    """For a torch that drops a launch's compile options, and takes ``enable_fp_fusion`` from the kernel's metadata."""

    def codegen(self, wrapper: Any) -> None:
        define = wrapper.define_kernel

        def define_unfused(name: str, source: str, *rest: Any, **named: Any) -> None:
            define(name, re.sub(r"(triton_meta=\{.*)\},", r"\1, 'enable_fp_fusion': False},", source), *rest, **named)

        with mock.patch.object(wrapper, "define_kernel", define_unfused):
            super().codegen(wrapper)


def add_triton_call(
    kernel: Any, programs: Any, arguments: dict[str, Any], writes: Collection[str], options: dict[str, Any]
) -> None:
    """Adds a launch that mutates exactly the tensors named in ``writes``.

    Inductor would infer those from the kernel's IR. It counts every pointer as written that a helper was given on the
    way to a store's address, so a kernel that scatters by its RoIs would be taken to overwrite them.
    """
    if hasattr(triton_kernel_wrap, "TensorAccesses"):
        tensors = [name for name, value in arguments.items() if isinstance(value, ir.TensorBox)]
        declared = ReadWrites(OrderedSet(map(StarDep, tensors)), OrderedSet(map(StarDep, writes)), OrderedSet())
        accesses: Any = triton_kernel_wrap.TensorAccesses(declared, can_fuse_epilogue=False)
        analysis = "identify_accessed_tensors"
    else:  # torch 2.11
        analysis, accesses = "identify_mutated_tensors", [name for name in arguments if name in writes]
    names_options = "launch_kwargs" in inspect.signature(ir.UserDefinedTritonKernel.__init__).parameters  # From 2.14.
    infer = getattr(triton_kernel_wrap, analysis)
    # Inductor reads the number of warps from an autotuner's configurations alone. With only one, it times nothing.
    options = dict(options)
    config = triton.Config({}, num_warps=options.pop("num_warps"))
    tuned = kernel if config.num_warps == triton.Config({}).num_warps else triton.autotune([config], key=[])(kernel)

    def identify(asked: Any, *rest: Any) -> Any:
        return accesses if asked is kernel else infer(asked, *rest)

    with _declaring, mock.patch.object(triton_kernel_wrap, analysis, identify):
        (ir.UserDefinedTritonKernel if names_options else _UnfusedKernel)(
            kernel_idx=triton_kernel_wrap.kernel_side_table.add_kernel(tuned),
            grid=[(programs, 1, 1)],
            tma_descriptor_metadata={},
            kernel_args={**arguments, **options},
            **({"launch_kwargs": tuple(options)} if names_options else {}),
        )
