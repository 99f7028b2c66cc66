"""A convolution with its epilogue: ``relu(convolution(input, weight) * scale + shift + residual)``, channels-last.

``dtype`` is the result's, and the input and the weight may be rounded to ``precision``.
With ``transpose`` the weight swaps its channels with its filters and is flipped, which gives an input's gradient.
A second op gives the weight's. Both live only between a post-grad pass and their lowering, so they have no eager kernel
and no saved program names them.
"""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("detops", "FRAGMENT")
_library.define(
    "_fused_convolution(Tensor input, Tensor weight, bool transpose, int[] stride, int[] padding, ScalarType dtype, "
    "ScalarType precision, Tensor? scale, Tensor? shift, Tensor? residual, bool relu) -> Tensor"
)
_library.define("_weight_gradient(Tensor grad, Tensor input, int[] window, int[] stride, int[] padding) -> Tensor")
fused_convolution = torch.ops.detops._fused_convolution.default
weight_gradient = torch.ops.detops._weight_gradient.default


@torch.library.register_fake(fused_convolution, lib=_library)
def _fake(input: Tensor, weight: Tensor, transpose: bool, stride: list[int], padding: list[int], *rest: Any) -> Tensor:
    axes = zip(input.shape[2:], weight.shape[2:], stride, padding, strict=True)
    size = [(extent + 2 * pad - window) // step + 1 for extent, window, step, pad in axes]
    return input.new_empty(input.shape[0], *size, weight.shape[int(transpose)], dtype=rest[0]).permute(0, 3, 1, 2)


@torch.library.register_fake(weight_gradient, lib=_library)
def _fake_weight_gradient(grad: Tensor, input: Tensor, window: list[int], *_: Any) -> Tensor:
    return grad.new_empty(grad.shape[1], input.shape[1], *window)
