"""Which convolutions our kernel takes from oneDNN. Shapes, dtype and instruction set decide, and never a timing."""

from typing import Any

import torch

from .._compat.inductor import custom_lowering, lowers_ops
from .._compat.shapes import is_known
from .._compat.toolchain import onednn_fuses, onednn_is_faster, vector_instructions
from .._core.precision import HALF
from .._core.settings import Settings
from ..passes.nodes import value_of

aten = torch.ops.aten
_FEWEST_FILTERS_IN_A_GROUP = 8  # With fewer, most lanes of our vectors would be idle.
_LARGEST_DILATION = 4  # We copy all that lies between a window's taps.


def may_rewrite(like: torch.Tensor, settings: Settings) -> bool:
    """Whether convolutions of this device and dtype are ours to arrange."""
    return (
        settings.fast_convolution
        and like.is_cpu
        and like.dtype in (torch.float32, *HALF)
        and lowers_ops()
        and not custom_lowering(aten.convolution.default)
        and vector_instructions() is not None
    )


def has_kernel(like: torch.Tensor, settings: Settings) -> bool:
    """Whether our kernel is the faster one for this device and dtype."""
    return may_rewrite(like, settings) and (like.dtype == torch.float32 or not onednn_is_faster(like.dtype))


def has_fixed_size(weight: Any) -> bool:
    return all(isinstance(n, int) and n > 0 for n in value_of(weight).shape)


def is_plain(input: Any, weight: Any, stride: Any, padding: Any, dilation: Any, transposed: Any, *_: Any) -> bool:
    """Two-dimensional and not transposed, with options that are known while compiling."""
    return (
        value_of(input).dim() == value_of(weight).dim() == 4
        and not transposed
        and len(stride) == len(padding) == len(dilation) == 2
        and all(isinstance(n, int) for n in (*stride, *padding, *dilation))
        and has_fixed_size(weight)
    )


def is_onednns(settings: Settings, convolution: Any) -> bool:
    """Whether a layer that is not ours can have oneDNN's fusions."""
    input, weight, _, *options = convolution.args
    image, (_, padding, dilation, *_) = value_of(input), options
    if not (may_rewrite(image, settings) and onednn_fuses(image.dtype) and is_plain(input, weight, *options)):
        return False
    # Its result takes the layout of its input. With one channel or one pixel, that does not count as channels-last.
    axes = zip(padding, dilation, value_of(weight).shape[2:], strict=True)
    grows = any(2 * pad > step * (window - 1) for pad, step, window in axes)
    return is_known(image.shape[1] > 1) and not grows


def is_spreading(settings: Settings, convolution: Any) -> bool:
    """Whether it is transposed with windows that do not overlap, which our kernel takes as a 1×1 convolution."""
    input, weight, _, stride, *options = convolution.args
    has_plain_options = options == [[0, 0], [1, 1], True, [0, 0], 1] and has_fixed_size(weight)
    return has_plain_options and stride == list(value_of(weight).shape[2:]) and has_kernel(value_of(input), settings)


def is_ours(settings: Settings, convolution: Any) -> bool:
    input, weight, _, *options = convolution.args
    _, _, dilation, _, _, groups = options
    if not (has_kernel(value_of(input), settings) and is_plain(input, weight, *options) and isinstance(groups, int)):
        return False
    filters, channels = value_of(weight).shape[:2]
    is_depthwise = channels == 1 and filters == groups
    has_pairs = channels % 2 == 0 or value_of(input).dtype != torch.bfloat16  # They are multiplied two at a time.
    fills_vectors = groups == 1 or is_depthwise or (has_pairs and filters // groups >= _FEWEST_FILTERS_IN_A_GROUP)
    return fills_vectors and max(dilation) <= _LARGEST_DILATION
