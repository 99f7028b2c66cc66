"""A convolution with what comes before and after it, and the gradient of its weight. Results are channels-last.

Both ops live only between a post-grad pass and their lowering, so they have no eager kernel and no saved program
names them. ``kernels/convolution.h`` has the same arguments:

- The input is ``parts`` joined along the channels, each enlarged ``2 ** zoom`` times. The groups follow from that.
- With ``transpose`` the weight swaps its channels with its filters and is flipped, which gives an input's gradient.
- ``padding`` is above, left, below and right.
- ``dtype`` is the result's, and the input and the weight may be rounded to ``precision``.
- ``by_filter`` is a bias, and a norm's mean, variance, gain and shift.
- The residual is enlarged too. It is added before the activation, or with ``adds_late`` after it.
- With ``spread`` each pixel of the result becomes that many rows and columns, as in a transposed convolution. The
  weight has all filters for the first of these places, then for the next. The lowering does this, not the kernel.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

MOST_PARTS = 8

_library = torch.library.Library("detops", "FRAGMENT")
_library.define(
    "_fused_convolution(Tensor[] parts, int[] zooms, Tensor weight, bool transpose, int[] stride, int[] padding, "
    "int[] dilation, ScalarType dtype, ScalarType precision, Tensor?[] by_filter, float epsilon, int activation, "
    "float[] parameters, Tensor? residual, int residual_zoom, bool adds_late, int[] spread) -> Tensor"
)
_library.define("_weight_gradient(Tensor grad, Tensor input, int[] window, int[] stride, int[] padding) -> Tensor")
fused_convolution = torch.ops.detops._fused_convolution.default
weight_gradient = torch.ops.detops._weight_gradient.default


@dataclass
class Layer:
    """The arguments of ``fused_convolution``, with tensors as nodes, fakes or IR."""

    parts: list[Any]
    zooms: list[int]
    weight: Any
    transpose: bool
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    dtype: torch.dtype
    precision: torch.dtype
    by_filter: list[Any] = field(default_factory=lambda: [None] * 5)
    epsilon: float = 0.0
    activation: int = 0
    parameters: list[float] = field(default_factory=lambda: [0.0, 0.0])
    residual: Any = None
    residual_zoom: int = 0
    adds_late: bool = False
    spread: list[int] = field(default_factory=lambda: [1, 1])


@torch.library.register_fake(fused_convolution, lib=_library)
def _fake(*args: Any) -> Tensor:
    layer = Layer(*args)
    first, size = layer.parts[0], []
    for axis in 0, 1:
        extent = first.shape[2 + axis] * 2 ** layer.zooms[0] + sum(layer.padding[axis::2])
        windows = (extent - layer.dilation[axis] * (layer.weight.shape[2 + axis] - 1) - 1) // layer.stride[axis] + 1
        size.append(windows * layer.spread[axis])
    filters = layer.weight.shape[int(layer.transpose)] // math.prod(layer.spread)
    return first.new_empty(first.shape[0], *size, filters, dtype=layer.dtype).permute(0, 3, 1, 2)


@torch.library.register_fake(weight_gradient, lib=_library)
def _fake_weight_gradient(grad: Tensor, input: Tensor, window: list[int], *_: Any) -> Tensor:
    return grad.new_empty(grad.shape[1], input.shape[1], *window)
