"""What Inductor has to be told about our convolutions."""

from typing import Any

import torch

from .._compat.inductor import freezing, freezing_patterns, lowering, mkldnn_fusion
from .._core import scope
from .._core.registry import Registry
from . import lowering as ours
from . import ops
from .choice import is_ours


def fast_convolution(registry: Registry) -> None:
    """Inductor can lower our convolutions, and freezing does not pack their weights for oneDNN. Anyone else's pattern,
    such as torchao's for int8, still gets the layer first."""
    for op, function in (ops.fused_convolution, ours.fused_convolution), (ops.weight_gradient, ours.weight_gradient):
        registry.set(lowering.lowerings, op, function)
        registry.set(lowering._maybe_layout_constraints, op, None)
    registry.wrap(freezing, "freezing_passes", _sparing_our_layers)


def _sparing_our_layers(stock: Any, *args: Any) -> None:
    freezing_patterns.lazy_init()
    changes = Registry()
    for table in freezing_patterns.pass_patterns:
        for entry in table.patterns.get(("call_function", torch.ops.aten.convolution.default), ()):
            if entry.extra_check.__module__ == mkldnn_fusion.__name__:
                changes.wrap(entry, "extra_check", _unless_ours)
    try:
        stock(*args)
    finally:
        changes.undo()


def _unless_ours(stock: Any, match: Any) -> bool:
    return not is_ours(scope.current(), match.output_node()) and stock(match)
