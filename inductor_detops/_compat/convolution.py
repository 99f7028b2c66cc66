"""Mends the predicted layout of a convolution, or its gradients, whose input has a size that depends on data.

The fault: for such an input the fake kernel does not ask which backend will run, and predicts a contiguous result.
Inductor's layout optimisation feeds the real kernel channels-last, and gets channels-last back. ``torch.compile`` then
fails a stride assertion, and AOTInductor reads the result with the wrong strides.

The mend asks the stock fake kernel about the same convolution at a typical size, and takes the layout from there.

A second fault: outside layout optimisation, and always in a backward graph, Inductor's lowerings need the value of each
stride, and fail if the height or width is unbacked. Such a convolution goes straight to ATen instead. Inductor also
sorts the strides of an input that has a second reader, with comparisons that unbacked strides cannot answer.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch._prims_common import are_strides_like_channels_last_or_false
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_guarding_hint, optimization_hint

from ..registry import Registry
from .pytree import tree_map_only

_TYPICAL_SIZE = 64
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def install(registry: Registry) -> None:
    for op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        registry.set_item(op_implementations_dict, op, functools.partial(_convolution, op_implementations_dict[op]))
        registry.set_item(lowering.lowerings, op, functools.partial(_lower, op, lowering.lowerings[op]))
    registry.set_attr(ir, "get_stride_order", functools.partial(_stride_order, ir.get_stride_order))


def _stride_order(stock: Callable[..., Any], seq: Any, shape_env: Any = None) -> Any:
    unbacked = (n.node.shape_env for n in seq if isinstance(n, torch.SymInt) and free_unbacked_symbols(n))
    return stock(seq, next(unbacked, None) if shape_env is None else shape_env)


def _lower(op: Any, stock: Callable[..., Any], image: Any, *args: Any, **kwargs: Any) -> Any:
    stock_copes = V.graph.layout_opt and op is torch.ops.aten.convolution.default
    if stock_copes or not free_unbacked_symbols(image.get_size()[2:]):
        return stock(image, *args, **kwargs)
    return lowering.fallback_handler(op, add_to_fallback_set=False)(image, *args, **kwargs)


def _at_typical_size(tensor: torch.Tensor) -> torch.Tensor:
    sizes, strides = (
        [optimization_hint(n, _TYPICAL_SIZE) for n in values] for values in (tensor.shape, tensor.stride())
    )
    return tensor.new_empty_strided(sizes, strides)


def _convolution(stock: Callable[..., Any], fake_mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    results = stock(fake_mode, op, *args, **kwargs)
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    if args[0].dim() not in _CHANNELS_LAST or all(has_guarding_hint(n) for tensor in tensors for n in tensor.shape):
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
