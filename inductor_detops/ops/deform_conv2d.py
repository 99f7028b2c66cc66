"""Deformable convolution, v1 and v2. Its second derivative goes through the decomposition of its backward op."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatcher import check
from ..decompositions.deform_conv2d import deform_conv2d_backward
from .checks import check_at_least, check_floating, check_same_device, check_shape
from .definition import OpDefinition, Policy
from .inputs import Scene

_OP = "deform_conv2d"
_FEATURES = ("input", "weight", "mask", "bias")
_OPTIONS = 9  # The arguments that follow the tensors.


def _check_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    check(
        value % divisor == 0, lambda: f"{_OP}: {name} is {value}, but must be a multiple of {divisor_name} ({divisor})."
    )


def _check(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any) -> None:
    stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, offset_groups, use_mask = options
    check_shape(_OP, "input", input, ("N", "C", "H", "W"))
    check_shape(_OP, "weight", weight, ("O", "C/groups", "KH", "KW"))
    check_floating(_OP, input=input, weight=weight, offset=offset, bias=bias, **({"mask": mask} if use_mask else {}))
    check_same_device(_OP, input=input, weight=weight, offset=offset, mask=mask, bias=bias)
    images, channels, height, width = input.shape
    filters, _, kernel_h, kernel_w = weight.shape
    check_at_least(_OP, 0, pad_h=pad_h, pad_w=pad_w)
    check_at_least(_OP, 1, stride_h=stride_h, stride_w=stride_w, dilation_h=dilation_h, dilation_w=dilation_w)
    check_at_least(_OP, 1, groups=groups, offset_groups=offset_groups, kernel_h=kernel_h, kernel_w=kernel_w)
    _check_multiple("the channel count of input", channels, "groups", groups)
    _check_multiple("the channel count of input", channels, "offset_groups", offset_groups)
    _check_multiple("the filter count of weight", filters, "groups", groups)
    check_shape(_OP, "weight", weight, (filters, channels // groups, kernel_h, kernel_w))
    check_shape(_OP, "bias", bias, (filters,))

    out_h = (height + 2 * pad_h - dilation_h * (kernel_h - 1) - 1) // stride_h + 1
    out_w = (width + 2 * pad_w - dilation_w * (kernel_w - 1) - 1) // stride_w + 1
    check_at_least(_OP, 1, **{"the output's height": out_h, "the output's width": out_w})
    samples = offset_groups * kernel_h * kernel_w
    check_shape(
        _OP, "offset", offset, (images, 2 * samples, out_h, out_w), ": 2 × offset_groups × KH × KW at each output pixel"
    )
    if use_mask:
        check_shape(
            _OP, "mask", mask, (images, samples, out_h, out_w), ": offset_groups × KH × KW at each output pixel"
        )


def _stock_kernel_checks(*args: Any) -> bool:
    """It divides by the strides and the numbers of groups before it looks at them, and computes its sizes in 32 bits.

    It samples the input before it finds fault with the weight's dtype or the bias. On a GPU it looks at the device of
    the input alone.
    """
    tensors, options = args[:-_OPTIONS], args[-_OPTIONS:]
    _, weight, _, _, bias = tensors
    return (
        min(*options[:2], *options[6:8]) > 0
        and max(options) < 2**15
        and bias.shape == weight.shape[:1]
        and weight.is_floating_point()
        and bias.is_floating_point()
        and len({tensor.device for tensor in tensors}) == 1
    )


def _fake(input: Tensor, weight: Tensor, offset: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape[0], weight.shape[0], *offset.shape[2:])


def _check_backward(grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, *rest: Any) -> None:
    _check(input, weight, offset, *rest)
    check_shape(_OP, "grad", grad, (input.shape[0], weight.shape[0], *offset.shape[2:]))
    check_floating(_OP, grad=grad)
    check_same_device(_OP, input=input, grad=grad)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:-_OPTIONS])
    ctx.options = inputs[-_OPTIONS:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops.torchvision._deform_conv2d_backward(grad, *ctx.saved_tensors, *ctx.options), *[None] * _OPTIONS


def _differentiate_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    pullback = torch.func.vjp(
        lambda *tensors: tuple(deform_conv2d_backward(*tensors, *ctx.options)), *ctx.saved_tensors
    )[1]
    return *pullback(grads), *[None] * _OPTIONS


def _sample(scene: Scene) -> tuple[Any, ...]:
    maps, channels = scene.maps(16), scene.size.channels
    weight, bias = scene.uniform(channels, channels, 3, 3) - 0.5, scene.uniform(channels)
    offset, mask = 4 * scene.uniform(1, 18, *maps.shape[2:]) - 2, scene.uniform(1, 9, *maps.shape[2:])
    return maps, weight, offset, mask, bias, *[1] * 8, True


_define = functools.partial(OpDefinition, setup_context=_setup, decomposition=_OP, cpp=_OP, triton=_OP)
OPS = (
    _define(
        name="torchvision::deform_conv2d",
        check=_check,
        fake=_fake,
        policy=Policy(geometry=("offset",), features=_FEATURES, results=("input",)),
        sample=_sample,
        backward=_differentiate,
        onnxscript_translates=True,
        stock_kernel_checks=_stock_kernel_checks,
    ),
    _define(
        name="torchvision::_deform_conv2d_backward",
        check=_check_backward,
        fake=lambda grad, *rest: tuple(tensor.new_empty(tensor.shape) for tensor in rest[:-_OPTIONS]),
        policy=Policy(
            geometry=("offset",), features=("grad", *_FEATURES), results=("input", "weight", "offset", "mask", "bias")
        ),
        sample=lambda scene: (scene.maps(16), *_sample(scene)),
        backward=_differentiate_backward,
        triton_is_deterministic=False,
    ),
)
