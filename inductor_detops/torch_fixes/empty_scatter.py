"""The gradient of a slice of a tensor with two data-dependent sizes fails an assertion when both are zero.

``box_iou`` of filtered boxes has one. To predict the scatter's result, PyTorch copies the input's storage, with a
formula for its length that is negative for such a tensor. A prediction needs no copy.
"""

from typing import Any

import torch
from torch import _prims_common
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._compat.shapes import is_known
from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(_prims_common, "clone_preserve_strides", _without_a_copy)


def _without_a_copy(stock: Any, x: torch.Tensor, **options: Any) -> torch.Tensor:
    if x.device.type == "meta" and has_free_unbacked_symbols(x.shape) and is_known(x.storage_offset() == 0):
        return x.new_empty_strided(x.shape, x.stride())
    return stock(x, **options)
