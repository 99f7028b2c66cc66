"""With CUDA graphs on, a scalar that is computed on the CPU for its ``item()`` is moved to the GPU, and waited for.

Inductor moves the inputs of any op on CPU scalars, without asking whether that op's result is on the GPU.
"""

import inspect
from typing import Any

from torch._inductor.fx_passes.post_grad import ConstructorMoverPass

from .fix import Registry, fix


@fix(probe=lambda: inspect.getsource(ConstructorMoverPass.find_movable_constructors).count("is_on_target_device") < 2)
def apply(registry: Registry) -> None:
    registry.wrap(ConstructorMoverPass, "all_inputs_are_cpu_scalar_or_on_target_device", _and_so_is_the_result)


def _and_so_is_the_result(stock: Any, mover: Any, node: Any) -> bool:
    return mover.is_on_target_device(node) and stock(mover, node)
