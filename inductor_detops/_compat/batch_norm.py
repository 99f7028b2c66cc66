"""Lets an eval-mode batch norm take a batch whose size depends on data, as the heads of the v2 R-CNNs give it.

The fault: ``aten.batch_norm`` first asks whether its input is empty, which an unbacked size cannot answer. With running
statistics it is a pointwise op that is right for an empty input too, so the question is skipped.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ..registry import Registry

_OP = torch.ops.aten.batch_norm.default
_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


def install(registry: Registry) -> None:
    # Only tracing looks at an op's Python kernels, so eager calls are untouched.
    registry.on_undo(_OP._dispatch_cache.clear)
    registry.set_item(_OP.py_kernels, _KEY, _batch_norm)
    _OP._dispatch_cache.clear()


def _batch_norm(*args: Any) -> torch.Tensor:
    input, weight, bias, mean, variance, training, momentum, eps, _ = args
    if training or mean is None or not has_free_unbacked_symbols(input):
        return _OP._op_dk(_KEY, *args)
    return torch.ops.aten._native_batch_norm_legit_no_training(input, weight, bias, mean, variance, momentum, eps)[0]
