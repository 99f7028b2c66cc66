"""The four RoI ops on a single map, which share their checks, their fake kernels and their derivatives.

Each is linear in its features (``roi_pool`` once its argmax is fixed), so its forward and its backward op are each
other's derivative, to any order. torchvision gives them different argument orders, so arguments go by name here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatcher import argument_names, bind_arguments, check, find_op
from .checks import check_at_least, check_dtype, check_rois, check_same_device, check_scales, check_shape
from .definition import OpDefinition, Policy
from .inputs import Scene

Arguments = dict[str, Any]
_MAP_SIZES = ("batch_size", "channels", "height", "width")


def _by_name(name: str, function: Callable[[Arguments], Any]) -> Callable[..., Any]:
    return lambda *args: function(bind_arguments(find_op(name), args, {}))


def _call(name: str, known: Arguments) -> Any:
    op = find_op(name)
    return op(*(known[argument] for argument in argument_names(op)))


def _save(ctx: Any, known: Arguments) -> None:
    ctx.tensor_names = [name for name, value in known.items() if isinstance(value, Tensor)]
    ctx.save_for_backward(*(known.pop(name) for name in ctx.tensor_names))
    ctx.options = known


def _saved(ctx: Any) -> Arguments:
    return {**ctx.options, **dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))}


def _define(
    op: str,
    *,
    index: str | None = None,
    position_sensitive: bool = False,
    transpose_of_backward: Callable[[Arguments], Tensor] | None = None,
    sampling: tuple[Any, ...] = (),
    stock_backward_is_wrong: bool = False,
    **files: Any,
) -> tuple[OpDefinition, OpDefinition]:
    """The definitions of a RoI op and of its backward op.

    Args:
        index: The name under which the backward op takes the forward op's second, int32 result, if it has one.
        transpose_of_backward: The linear map that the backward op is the transpose of, if not the forward op itself.
        sampling: The arguments of a sample that follow the pooled size.
    """
    forward_name, backward_name = f"torchvision::{op}", f"torchvision::_{op}_backward"

    def pooled_shape(given: Arguments, channels: int) -> tuple[int, ...]:
        height, width = given["pooled_height"], given["pooled_width"]
        check_at_least(op, int(position_sensitive), pooled_height=height, pooled_width=width)
        if position_sensitive:
            check(
                channels % (height * width) == 0,
                lambda: f"{op}: input has {channels} channels, but a multiple of {height}×{width} bins was expected.",
            )
        return given["rois"].shape[0], channels // (height * width) if position_sensitive else channels, height, width

    def check_forward(given: Arguments) -> None:
        check_rois(op, given["rois"], input=given["input"])
        check_scales(op, given["spatial_scale"])
        pooled_shape(given, given["input"].shape[1])

    def fake_forward(given: Arguments) -> Tensor | tuple[Tensor, Tensor]:
        output = given["input"].new_empty(pooled_shape(given, given["input"].shape[1]))
        return (output, torch.empty_like(output, dtype=torch.int32)) if index else output

    def check_backward(given: Arguments) -> None:
        grad = given["grad"]
        check_rois(op, given["rois"], grad=grad)
        check_scales(op, given["spatial_scale"])
        check_at_least(op, 0, **{name: given[name] for name in _MAP_SIZES})
        check_shape(op, "grad", grad, pooled_shape(given, given["channels"]))
        if index:
            check_shape(op, index, given[index], grad.shape)
            check_dtype(op, index, given[index], torch.int32)
            check_same_device(op, grad=grad, **{index: given[index]})

    def setup_forward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        known = bind_arguments(find_op(forward_name), inputs, {})
        known.update(zip(_MAP_SIZES, known.pop("input").shape, strict=True))
        _save(ctx, {**known, index: output[1]} if index else known)

    def setup_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        known = bind_arguments(find_op(backward_name), inputs, {})
        del known["grad"]
        _save(ctx, known)

    def first_only(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)

    def differentiate_forward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return first_only(ctx, _call(backward_name, {**_saved(ctx), "grad": grad}))

    def differentiate_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        known = {**_saved(ctx), "input": grad}
        if transpose_of_backward:
            return first_only(ctx, transpose_of_backward(known))
        result = _call(forward_name, known)
        # The forward op marks a non-finite RoI with NaN, but the backward op ignores its row.
        finite = known["rois"].isfinite().all(1)[:, None, None, None]
        return first_only(ctx, torch.where(finite, result[0] if index else result, 0))

    def sample(scene: Scene) -> tuple[Any, ...]:
        channels = max(scene.size.channels // 8, 1) * scene.size.bins**2 if position_sensitive else None
        return scene.maps(16, channels), scene.scattered_rois(), 1 / 16, *scene.bins, *sampling

    def sample_backward(scene: Scene) -> tuple[Any, ...]:
        known = bind_arguments(find_op(forward_name), given := sample(scene), {})
        known.update(zip(_MAP_SIZES, given[0].shape, strict=True))
        known["grad"] = scene.uniform(*pooled_shape(known, known["channels"]))
        if index:
            known[index] = forward.load("decomposition")(*given)[1]
        return tuple(known[name] for name in argument_names(find_op(backward_name)))

    def stock_kernel_checks(input: Tensor, rois: Tensor, scale: float, height: int, width: int, *_: Any) -> bool:
        if op == "roi_pool" and rois.shape[1:] != (5,):
            return False  # Its kernel reads five values a row, however many there are.
        return input.dim() <= 4 and math.isfinite(scale) and rois.dim() <= 2 and 0 < abs(height * width) < 2**31

    onnx, indices = files.pop("onnx", None), (index,) if index else ()
    define = functools.partial(OpDefinition, decomposition=op, boxes=("rois",), **files)
    forward = define(
        name=forward_name,
        check=_by_name(forward_name, check_forward),
        fake=_by_name(forward_name, fake_forward),
        policy=Policy(geometry=("rois",), features=("input",), results=("input", None) if index else ("input",)),
        sample=sample,
        setup_context=setup_forward,
        backward=differentiate_forward,
        onnx=onnx,
        stock_kernel_checks=stock_kernel_checks,
    )
    return forward, define(
        name=backward_name,
        check=_by_name(backward_name, check_backward),
        fake=_by_name(backward_name, lambda given: given["grad"].new_empty([given[name] for name in _MAP_SIZES])),
        policy=Policy(geometry=("rois",), features=("grad",), indices=indices, results=("grad",)),
        sample=sample_backward,
        setup_context=setup_backward,
        backward=differentiate_backward,
        triton_is_deterministic=not index,
        stock_kernel_is_wrong=stock_backward_is_wrong,
    )


def _read_at_argmax(known: Arguments) -> Tensor:
    maps, argmax = known["input"], known["argmax"]
    image = known["rois"][:, 0].long()[:, None, None, None]
    channel = torch.arange(maps.shape[1], device=maps.device)[:, None, None]
    return torch.where(argmax >= 0, maps.flatten(2)[image, channel, argmax.clamp(min=0)], 0)


_by_position = functools.partial(_define, index="channel_mapping", position_sensitive=True, cpp="position_sensitive")
OPS = (
    *_define("roi_align", sampling=(2, False), cpp="roi_align", triton="roi_align", onnx="roi_align"),
    *_define("roi_pool", index="argmax", transpose_of_backward=_read_at_argmax, cpp="roi_pool", triton="roi_pool"),
    *_by_position("ps_roi_align", sampling=(2,), triton="roi_align"),
    # torchvision's backward kernel spreads gradient onto the map's last row and column, which its forward never reads.
    *_by_position("ps_roi_pool", stock_backward_is_wrong=True, triton="roi_pool"),
)
