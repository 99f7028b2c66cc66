"""What RoIAlign on a pyramid is for upright and rotated RoIs alike: its checks, fakes, samples and derivatives.

It is linear in its features, so its forward and its backward op are each other's derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatcher import check, find_op
from .checks import check_at_least, check_dtype, check_rois, check_same_device, check_scales, check_shape
from .definition import Policy
from .inputs import Scene


def fake(features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *options: Any) -> Tensor:
    return features[0].new_empty(rois.shape[0], features[0].shape[1], *options[:2])


def _fake_backward(grad: Tensor, rois: Tensor, levels: Tensor, scales: list[float], *rest: Any) -> list[Tensor]:
    images, heights, widths, *_ = rest
    return [grad.new_empty(images, grad.shape[1], *size) for size in zip(heights, widths, strict=True)]


def _check_levels(op: str, rois: Tensor, levels: Tensor, scales: Sequence[float], **per_level: Sequence[Any]) -> None:
    check_shape(op, "levels", levels, rois.shape[:1], ", one for each RoI")
    check_dtype(op, "levels", levels, torch.int64)
    check_same_device(op, rois=rois, levels=levels)
    check(len(scales) > 0, lambda: f"{op}: scales is empty, but there must be at least one level.")
    check_scales(op, *scales)
    for name, values in per_level.items():
        if len(values) != len(scales):
            raise RuntimeError(f"{op}: {name} has {len(values)} entries, but scales has {len(scales)}.")


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, rois, levels, scales, _, _, *options = inputs
    ctx.save_for_backward(rois, levels)
    heights, widths = ([tensor.shape[dim] for tensor in features] for dim in (2, 3))
    ctx.rest = (scales, features[0].shape[0], heights, widths, *options)


def _setup_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    grad, rois, levels, scales, _, _, _, *options = inputs
    ctx.save_for_backward(rois, levels)
    ctx.rest = (scales, *grad.shape[2:], *options)


def shared_fields(op: str, *, rotated: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the definition of ``detops::OP``, and of ``detops::OP_backward``."""

    def check_forward(features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *options: Any) -> None:
        named = {f"features[{level}]": tensor for level, tensor in enumerate(features)}
        check_rois(op, rois, rotated, **named)
        _check_levels(op, rois, levels, scales, features=features)
        check_at_least(op, 0, pooled_height=options[0], pooled_width=options[1])
        for name, tensor in named.items():
            check_shape(op, name, tensor, (*features[0].shape[:2], "H", "W"), ", as features[0] is")
            check_dtype(op, name, tensor, features[0].dtype)

    def check_backward(grad: Tensor, rois: Tensor, levels: Tensor, scales: list[float], *rest: Any) -> None:
        _, heights, widths, *_ = rest
        check_rois(op, rois, rotated, grad=grad)
        check_shape(op, "grad", grad, (rois.shape[0], "C", "H", "W"))
        _check_levels(op, rois, levels, scales, heights=heights, widths=widths)

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return find_op(f"detops::{op}_backward")(grad, *ctx.saved_tensors, *ctx.rest), *[None] * 7

    def differentiate_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        rois, levels = ctx.saved_tensors
        pooled = find_op(f"detops::{op}")(grads, rois, levels, *ctx.rest)
        return torch.where(rois.isfinite().all(1)[:, None, None, None], pooled, 0), *[None] * 8

    def sample(scene: Scene) -> tuple[Any, ...]:
        strides, rois = (4, 8, 16, 32), scene.scattered_rois()
        side = (rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt()
        levels = (side / 56).log2().floor().clamp(0, len(strides) - 1).long()
        rois = torch.cat([rois[:, :1], scene.turned(rois[:, 1:])], 1) if rotated else rois
        return [scene.maps(n) for n in strides], rois, levels, [1 / n for n in strides], *scene.bins, 2, rotated

    def sample_backward(scene: Scene) -> tuple[Any, ...]:
        pyramid, *placed = sample(scene)[:4]
        extents = ([maps.shape[axis] for maps in pyramid] for axis in (2, 3))
        return scene.uniform(scene.size.rois, scene.size.channels, *scene.bins), *placed, 1, *extents, 2, rotated

    def fields(features: str, *functions: Any) -> dict[str, Any]:
        policy = Policy(geometry=("rois",), features=(features,), indices=("levels",), results=(features,))
        named = zip(("check", "fake", "sample", "setup_context", "backward"), functions, strict=True)
        return {"boxes": ("rois",), "policy": policy, **dict(named)}

    return (
        fields("features", check_forward, fake, sample, _setup, differentiate),
        fields("grad", check_backward, _fake_backward, sample_backward, _setup_backward, differentiate_backward),
    )
