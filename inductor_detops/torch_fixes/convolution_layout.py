"""A convolution with an unbacked size is predicted in the wrong layout, so that a package gives wrong numbers.

For such an input the fake kernel does not ask which backend will run. Inductor's layout optimisation feeds the real
kernel channels-last, and gets channels-last back. ``torch.compile`` then fails a stride assertion, and AOTInductor
reads the result with the wrong strides. The fix takes the layout from the same convolution at a typical size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import are_strides_like_channels_last_or_false
from torch._subclasses.fake_impls import op_implementations_dict
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .._compat.pytree import tree_map_only
from .._compat.shapes import has_example_value, typical_value
from .fix import Registry, fix

_TYPICAL_SIZE = 64
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@fix()
def apply(registry: Registry) -> None:
    for op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        registry.wrap(op_implementations_dict, op, _convolution)


def _at_typical_size(tensor: torch.Tensor) -> torch.Tensor:
    sizes, strides = ([typical_value(n, _TYPICAL_SIZE) for n in values] for values in (tensor.shape, tensor.stride()))
    return tensor.new_empty_strided(sizes, strides)


def _convolution(stock: Callable[..., Any], fake_mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        results = stock(fake_mode, op, *args, **kwargs)
    except GuardOnDataDependentSymNode:  # An older torch does ask, if the batch's size is known.
        with in_kernel_invocation_manager(fake_mode):
            shaped = op(*args, **kwargs)
            results = tree_map_only(torch.Tensor, lambda meta: FakeTensor(fake_mode, meta, args[0].fake_device), shaped)
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    if args[0].dim() not in _CHANNELS_LAST or all(has_example_value(n) for tensor in tensors for n in tensor.shape):
        return results
    with fake_mode:
        typical = stock(fake_mode, op, *tree_map_only(torch.Tensor, _at_typical_size, args), **kwargs)
        return (
            tuple(map(_laid_out_as, typical, results)) if isinstance(results, tuple) else _laid_out_as(typical, results)
        )


def _laid_out_as(typical: Any, result: Any) -> Any:
    if result is None or not are_strides_like_channels_last_or_false(typical.shape, typical.stride()):
        return result
    return torch.empty_like(result, memory_format=_CHANNELS_LAST[result.dim()])
