"""An AOTInductor package's loops are written for the number of threads that built it.

They run on that many, whatever the machine. If it was the number of logical CPUs, a newer torch lets them run on any
number, but still gives a reduction just that many accumulators: on a larger machine it writes past them.
With the fix they run on as many threads as torch is set to, unless ``cpp.threads`` names a number.
"""

from typing import Any

from torch._inductor import config
from torch._inductor.codegen.cpp import CppKernel, WorkSharing
from torch._inductor.virtualized import V

from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    # For the whole build, `cpp.dynamic_threads` would also share the smallest loop among the threads.
    registry.wrap(WorkSharing, "parallel", _for_any_number)
    registry.wrap(CppKernel, "_gen_parallel_reduction_buffers", _for_any_number)


def _for_any_number(stock: Any, *args: Any, **kwargs: Any) -> Any:
    if V.aot_compilation is not True or config.cpp.threads >= 1:
        return stock(*args, **kwargs)
    with config.patch({"cpp.dynamic_threads": True}):
        return stock(*args, **kwargs)
