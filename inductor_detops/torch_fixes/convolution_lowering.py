"""Inductor cannot lower a convolution whose height or width is unbacked.

Outside layout optimisation, and always in a backward graph, its lowerings need the value of each stride. Such a
convolution goes straight to ATen instead. It also sorts the strides of an input that has a second reader, with
comparisons that unbacked strides cannot answer.
"""

import functools
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._compat.inductor import V, ir, lowering
from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    for op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        registry.wrap(lowering.lowerings, op, functools.partial(_lower, op))
    registry.wrap(ir, "get_stride_order", _stride_order)


def _stride_order(stock: Any, seq: Any, shape_env: Any = None) -> Any:
    unbacked = (n.node.shape_env for n in seq if isinstance(n, torch.SymInt) and free_unbacked_symbols(n))
    return stock(seq, next(unbacked, None) if shape_env is None else shape_env)


def _lower(op: Any, stock: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
    stock_copes = V.graph.layout_opt and op is torch.ops.aten.convolution.default
    if stock_copes or not free_unbacked_symbols(image.get_size()[2:]):
        return stock(image, *args, **kwargs)
    return lowering.fallback_handler(op, add_to_fallback_set=False)(image, *args, **kwargs)
