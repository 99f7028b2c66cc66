"""RoIAlign on a feature pyramid as one op: ``levels`` names each RoI's map, and one that names none gives zeros."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatcher import check
from ..decompositions import pyramid_by_level
from .checks import check_at_least, check_dtype, check_rois, check_same_device, check_shape
from .definition import OpDefinition, Policy
from .inputs import Scene

_OP, _FILE = "multiscale_roi_align", "roi_align"


def _check_levels(rois: Tensor, levels: Tensor, scales: Sequence[float], **per_level: Sequence[Any]) -> None:
    check_shape(_OP, "levels", levels, rois.shape[:1], ", one for each RoI")
    check_dtype(_OP, "levels", levels, torch.int64)
    check_same_device(_OP, rois=rois, levels=levels)
    check(len(scales) > 0, lambda: f"{_OP}: scales is empty, but there must be at least one level.")
    for name, values in per_level.items():
        if len(values) != len(scales):
            raise RuntimeError(f"{_OP}: {name} has {len(values)} entries, but scales has {len(scales)}.")


def _check(features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *options: Any) -> None:
    named = {f"features[{level}]": tensor for level, tensor in enumerate(features)}
    check_rois(_OP, rois, **named)
    _check_levels(rois, levels, scales, features=features)
    check_at_least(_OP, 0, pooled_height=options[0], pooled_width=options[1])
    for name, tensor in named.items():
        check_shape(_OP, name, tensor, (*features[0].shape[:2], "H", "W"), ", as features[0] is")
        check_dtype(_OP, name, tensor, features[0].dtype)


def _fake(features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *options: Any) -> Tensor:
    return features[0].new_empty(rois.shape[0], features[0].shape[1], *options[:2])


def _eager(features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *options: Any) -> Tensor:
    output = _fake(features, rois, levels, scales, *options).zero_()
    for level, (feature_map, scale) in enumerate(zip(features, scales, strict=True)):
        (rows,) = torch.where(levels == level)
        output[rows] = torch.ops.torchvision.roi_align(feature_map, rois[rows], scale, *options)
    return output


def _check_backward(grad: Tensor, rois: Tensor, levels: Tensor, scales: list[float], *rest: Any) -> None:
    _, heights, widths, *_ = rest
    check_rois(_OP, rois, grad=grad)
    check_shape(_OP, "grad", grad, (rois.shape[0], "C", "H", "W"))
    _check_levels(rois, levels, scales, heights=heights, widths=widths)


def _fake_backward(grad: Tensor, rois: Tensor, levels: Tensor, scales: list[float], *rest: Any) -> list[Tensor]:
    images, heights, widths, *_ = rest
    return [grad.new_empty(images, grad.shape[1], *size) for size in zip(heights, widths, strict=True)]


def _eager_backward(grad: Tensor, rois: Tensor, levels: Tensor, scales: list[float], *rest: Any) -> list[Tensor]:
    images, heights, widths, *options = rest

    def on_level(level: int) -> Tensor:
        (rows,) = torch.where(levels == level)
        sizes = (*grad.shape[2:], images, grad.shape[1], heights[level], widths[level])
        return torch.ops.torchvision._roi_align_backward(grad[rows], rois[rows], scales[level], *sizes, *options)

    return [on_level(level) for level in range(len(scales))]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, rois, levels, scales, _, _, *options = inputs
    ctx.save_for_backward(rois, levels)
    heights, widths = ([tensor.shape[dim] for tensor in features] for dim in (2, 3))
    ctx.rest = (scales, features[0].shape[0], heights, widths, *options)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return torch.ops.detops.multiscale_roi_align_backward(grad, *ctx.saved_tensors, *ctx.rest), *[None] * 7


def _setup_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    grad, rois, levels, scales, _, _, _, *options = inputs
    ctx.save_for_backward(rois, levels)
    ctx.rest = (scales, *grad.shape[2:], *options)


def _differentiate_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    rois, levels = ctx.saved_tensors
    pooled = torch.ops.detops.multiscale_roi_align(grads, rois, levels, *ctx.rest)
    return torch.where(rois.isfinite().all(1)[:, None, None, None], pooled, 0), *[None] * 8


def _sample(scene: Scene) -> tuple[Any, ...]:
    strides, rois = (4, 8, 16, 32), scene.scattered_rois()
    side = (rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt()
    levels = (side / 56).log2().floor().clamp(0, len(strides) - 1).long()
    return [scene.maps(n) for n in strides], rois, levels, [1 / n for n in strides], *scene.bins, 2, False


def _sample_backward(scene: Scene) -> tuple[Any, ...]:
    pyramid, *placed = _sample(scene)[:4]
    extents = ([maps.shape[axis] for maps in pyramid] for axis in (2, 3))
    return scene.uniform(scene.size.rois, scene.size.channels, *scene.bins), *placed, 1, *extents, 2, False


_define = functools.partial(OpDefinition, boxes=("rois",), decomposition=_FILE, cpp=_FILE, triton=_FILE)
OPS = (
    _define(
        name="detops::multiscale_roi_align",
        schema="(Tensor[] features, Tensor rois, Tensor levels, float[] scales, SymInt pooled_height, "
        "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor",
        check=_check,
        fake=_fake,
        policy=Policy(geometry=("rois",), features=("features",), indices=("levels",), results=("features",)),
        sample=_sample,
        onnx=_FILE,
        on_gpu=pyramid_by_level.forward,
        eager=_eager,
        built_on="torchvision::roi_align",
        setup_context=_setup,
        backward=_differentiate,
    ),
    _define(
        name="detops::multiscale_roi_align_backward",
        schema="(Tensor grad, Tensor rois, Tensor levels, float[] scales, SymInt batch_size, SymInt[] heights, "
        "SymInt[] widths, int sampling_ratio, bool aligned) -> Tensor[]",
        check=_check_backward,
        fake=_fake_backward,
        policy=Policy(geometry=("rois",), features=("grad",), indices=("levels",), results=("grad",)),
        sample=_sample_backward,
        on_gpu=pyramid_by_level.backward,
        eager=_eager_backward,
        built_on="torchvision::_roi_align_backward",
        setup_context=_setup_backward,
        backward=_differentiate_backward,
    ),
)
