"""Multi-scale deformable attention. Its second derivative goes through the decomposition of its backward op."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..decompositions.deform_attn import ms_deform_attn_backward
from .checks import check_dtype, check_floating, check_same_device, check_shape
from .definition import OpDefinition, Policy
from .inputs import Scene

_OP, _FILE = "ms_deform_attn", "deform_attn"


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Deformable DETR's attention: for each query and head, a weighted sum of points between the cells of some maps.

    Args:
        value: [B, cells, heads, channels], with the maps one after the other, each row by row.
        spatial_shapes: Each map's height and width, as a list or as an integer tensor [levels, 2].
        sampling_locations: [B, Q, heads, levels, points, 2], as x and y from 0 to 1. Beyond a map there are zeros.
        attention_weights: [B, Q, heads, levels, points].

    Returns:
        [B, Q, heads × channels], in the dtype of ``value``. It has a gradient for all but the shapes.
    """
    if not isinstance(spatial_shapes, Tensor):
        if not (len(spatial_shapes) and all(_is_size(shape) for shape in spatial_shapes)):
            raise ValueError(f"{_OP}: spatial_shapes must hold a pair of integers for each level: height and width.")
        spatial_shapes = shapes_as_tensor(spatial_shapes, value)
    elif not spatial_shapes.is_floating_point():
        spatial_shapes = spatial_shapes.to(value.device, torch.int64)
    return torch.ops.detops.ms_deform_attn(value, spatial_shapes, sampling_locations, attention_weights)


def _is_size(shape: Any) -> bool:
    return hasattr(shape, "__len__") and len(shape) == 2 and not any(isinstance(side, float) for side in shape)


def shapes_as_tensor(shapes: Sequence[Sequence[int]], like: Tensor) -> Tensor:
    """Made on the device, so that a size may be symbolic and nothing is copied from the host."""
    return torch.stack(
        [torch.stack([like.new_full((), side, dtype=torch.int64) for side in shape]) for shape in shapes]
    )


def _check(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> None:
    check_shape(_OP, "value", value, ("B", "cells", "heads", "channels"))
    check_shape(_OP, "spatial_shapes", shapes, ("levels", 2))
    check_dtype(_OP, "spatial_shapes", shapes, torch.int64)
    check_shape(
        _OP, "sampling_locations", locations, (value.shape[0], "Q", value.shape[2], shapes.shape[0], "points", 2)
    )
    check_shape(_OP, "attention_weights", weights, locations.shape[:5], ", one for each location")
    named = {"value": value, "sampling_locations": locations, "attention_weights": weights}
    check_floating(_OP, **named)
    check_same_device(_OP, **named, spatial_shapes=shapes)


def _size_of_result(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> tuple[int, ...]:
    return *locations.shape[:2], value.shape[2] * value.shape[3]


def _check_backward(grad: Tensor, *inputs: Tensor) -> None:
    _check(*inputs)
    check_shape(_OP, "grad", grad, _size_of_result(*inputs))
    check_floating(_OP, grad=grad)
    check_same_device(_OP, value=inputs[0], grad=grad)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    by_value, *others = torch.ops.detops.ms_deform_attn_backward(grad, *ctx.saved_tensors)
    return by_value, None, *others


def _differentiate_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    grad, value, shapes, *rest = ctx.saved_tensors
    _, pullback, *_ = torch.func.vjp(
        lambda grad, value, *rest: ms_deform_attn_backward(grad, value, shapes, *rest), grad, value, *rest
    )
    found = pullback(grads)
    return *found[:2], None, *found[2:]


def _sample(scene: Scene) -> tuple[Tensor, ...]:
    """The encoder's: each cell asks for four points on each map, a few cells from its own place."""
    shapes = torch.tensor([[-(-side // stride) for side in scene.size.image] for stride in (8, 16, 32, 64)])
    centres = [
        torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in shape)) for shape in shapes.tolist()
    ]
    places, heads = torch.cat(centres).flip(1)[:, None, None, None], max(scene.size.channels // 32, 1)
    locations = places + 2 * scene.normal(1, len(places), heads, 4, 4, 2) / shapes.flip(1)[:, None]
    weights = scene.normal(1, len(places), heads, 16).softmax(3).unflatten(3, (4, 4))
    return scene.normal(1, len(places), heads, scene.size.channels // heads), shapes, locations, weights


def _sample_backward(scene: Scene) -> tuple[Tensor, ...]:
    inputs = _sample(scene)
    return scene.normal(*_size_of_result(*inputs)), *inputs


def _policy(*features: str, results: tuple[str, ...]) -> Policy:
    features = (*features, "value", "attention_weights")
    return Policy(geometry=("sampling_locations",), features=features, indices=("spatial_shapes",), results=results)


_INPUTS = "Tensor value, Tensor spatial_shapes, Tensor sampling_locations, Tensor attention_weights"
_define = functools.partial(
    OpDefinition,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    decomposition=_FILE,
    header=f"{_FILE}.h",
    triton=_FILE,
)
OPS = (
    _define(
        name="detops::ms_deform_attn",
        schema=f"({_INPUTS}) -> Tensor",
        check=_check,
        fake=lambda value, *rest: value.new_empty(_size_of_result(value, *rest)),
        policy=_policy(results=("value",)),
        sample=_sample,
        backward=_differentiate,
        onnx_decomposes=True,
    ),
    _define(
        name="detops::ms_deform_attn_backward",
        schema=f"(Tensor grad, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
        check=_check_backward,
        fake=lambda grad, value, _, *rest: tuple(tensor.new_empty(tensor.shape) for tensor in (value, *rest)),
        policy=_policy("grad", results=("value", "sampling_locations", "attention_weights")),
        sample=_sample_backward,
        backward=_differentiate_backward,
        triton_is_deterministic=False,
    ),
)
