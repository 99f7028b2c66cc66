"""Inductor cannot lower a convolution whose height or width is unbacked.

Outside layout optimisation, and always in a backward graph, its lowerings need the value of each stride. Such a
convolution goes straight to ATen instead. It also sorts the strides of an input that has a second reader, with
comparisons that unbacked strides cannot answer. And for an empty batch, the weight's gradient has the weight's layout
and not the predicted one.
"""

import functools
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from .._compat.inductor import V, ir, lowering
from .._compat.shapes import typical_value
from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    for op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        registry.wrap(lowering.lowerings, op, functools.partial(_lower, op))
    registry.wrap(ir, "get_stride_order", _stride_order)
    registry.wrap(ir.Layout, "is_stride_ordered", _is_stride_ordered)


def _stride_order(stock: Any, seq: Any, shape_env: Any = None) -> Any:
    unbacked = (n.node.shape_env for n in seq if isinstance(n, torch.SymInt) and free_unbacked_symbols(n))
    try:
        return stock(seq, next(unbacked, None) if shape_env is None else shape_env)
    except GuardOnDataDependentSymNode:  # An older torch does not turn to typical values by itself.
        return stock([typical_value(n) for n in seq])


def _is_stride_ordered(stock: Any, layout: Any, order: Any) -> bool:
    try:
        return stock(layout, order)
    except GuardOnDataDependentSymNode:  # As above.
        sizes, strides = map(V.graph.sizevars.optimization_hints, (layout.size, layout.stride))
        return stock(ir.FixedLayout(layout.device, layout.dtype, sizes, strides), order)


def _lower(op: Any, stock: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
    if op is torch.ops.aten.convolution_backward.default and free_unbacked_symbols(image.get_size()[0]):
        strides = [tensor.maybe_get_stride() or [] for tensor in (image, args[0])]
        if any(len(stride) == 4 and stride[1] == 1 for stride in strides):
            args = (args[0], ir.ExternKernel.require_channels_last(args[1]), *args[2:])
    stock_copes = V.graph.layout_opt and op is torch.ops.aten.convolution.default
    if stock_copes or not free_unbacked_symbols(image.get_size()[2:]):
        return stock(image, *args, **kwargs)
    return lowering.fallback_handler(op, add_to_fallback_set=False)(image, *args, **kwargs)
