"""Inductor's node for a hand-written Triton kernel."""

import threading
from collections.abc import Collection
from typing import Any
from unittest import mock

from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import ir
from torch._inductor.dependencies import ReadWrites, StarDep
from torch.utils._filelock import FileLock
from torch.utils._ordered_set import OrderedSet

_declaring = threading.Lock()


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
    infer = triton_kernel_wrap.identify_accessed_tensors

    def identify(asked: Any, *rest: Any) -> Any:
        return accesses if asked is kernel else infer(asked, *rest)

    with _declaring, mock.patch.object(triton_kernel_wrap, "identify_accessed_tensors", identify):
        ir.UserDefinedTritonKernel(
            kernel_idx=triton_kernel_wrap.kernel_side_table.add_kernel(kernel),
            grid=[(programs, 1, 1)],
            tma_descriptor_metadata={},
            kernel_args={**arguments, **options},
            launch_kwargs=tuple(options),
        )
