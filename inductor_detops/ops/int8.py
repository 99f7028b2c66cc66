"""The two ops of a quantised program. A byte ``q`` stands for ``(q - zero_point) * step``. Results are channels-last.

``int8_convolution`` is ``clamp(sums * scale + shift + residual * residual_scale, low, high)``, rounded if ``dtype`` is
uint8. ``sums`` is the convolution of the bytes as they are, padded with ``pad_value``. The weight is packed once, as
``[panel of 64 filters, row of the window, quad, filter, 4]``, where quads run along that row's pixels and channels.

``int8_roi_align`` pools ``(features[level] - zero_points[level]) * factors[level]``, adds ``zero_point`` and rounds.
"""

from typing import Any

import torch
from torch import Tensor

from ..decompositions.int8 import PANEL, QUAD
from .checks import ROI_ADVICE, check_at_least, check_dtype, check_same_device, check_shape
from .definition import OpDefinition

DEEPEST_WINDOW = 2**31 // (255 * 128)  # In bytes. The sums of a deeper one could overflow.


def _channels_last(like: Tensor, images: Any, channels: Any, *sides: Any, dtype: torch.dtype) -> Tensor:
    return like.new_empty(images, *sides, channels, dtype=dtype).permute(0, 3, 1, 2)


def _sides(input: Tensor, *geometry: list[int]) -> list[Any]:
    axes = zip(input.shape[2:], *geometry, strict=True)
    return [(side + 2 * pad - gap * (window - 1) - 1) // step + 1 for side, window, step, pad, gap in axes]


def _fake_convolution(input: Tensor, weight: Tensor, scale: Tensor, *rest: Any) -> Tensor:
    return _channels_last(input, input.shape[0], scale.shape[0], *_sides(input, *rest[3:7]), dtype=rest[-1])


def _check_convolution(input: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, *rest: Any) -> None:
    op, (residual, _, window, stride, padding, dilation, pad_value, low, high, dtype) = "int8_convolution", rest
    check_shape(op, "input", input, ("N", "C", "H", "W"))
    check_dtype(op, "input", input, torch.uint8)
    check_shape(op, "scale", scale, ("filters",))
    check_at_least(op, 1, window=min(window), stride=min(stride), dilation=min(dilation), channels=input.shape[1])
    check_at_least(op, 0, padding=min(padding))
    check_at_least(op, 1, **dict(zip(("the result's height", "its width"), _sides(input, *rest[2:6]), strict=True)))
    filters, run = scale.shape[0], window[1] * input.shape[1]
    packed = [(filters + PANEL - 1) // PANEL, window[0], (run + QUAD - 1) // QUAD, PANEL, QUAD]
    for name, tensor, shape, kind in (
        ("weight", weight, packed, torch.int8),
        ("scale", scale, [filters], torch.float32),
        ("shift", shift, [filters], torch.float32),
    ):
        check_shape(op, name, tensor, shape)
        check_dtype(op, name, tensor, kind)
        if not tensor.is_contiguous():
            raise RuntimeError(f"{op}: {name} has strides {tensor.stride()}, but must be contiguous.")
    if residual is not None:
        check_shape(op, "residual", residual, (input.shape[0], filters, *_sides(input, *rest[2:6])), ", as the result")
        check_dtype(op, "residual", residual, torch.uint8)
    check_same_device(op, input=input, weight=weight, scale=scale, shift=shift, residual=residual)
    if window[0] * run > DEEPEST_WINDOW:
        raise RuntimeError(f"{op}: a window has {window[0] * run} bytes, but the sums hold only {DEEPEST_WINDOW}.")
    if dtype not in (torch.uint8, torch.float32):
        raise RuntimeError(f"{op}: dtype is {dtype}, but torch.uint8 or torch.float32 was expected.")
    _check_bytes(op, pad_value=pad_value, **({"low": low, "high": high} if dtype == torch.uint8 else {}))


def _check_bytes(op: str, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 255:
            raise RuntimeError(f"{op}: {name} is {value}, but must be from 0 to 255.")


def _fake_roi_align(features: list[Tensor], rois: Tensor, levels: Any, scales: list[float], *rest: Any) -> Tensor:
    return _channels_last(rois, rois.shape[0], features[0].shape[1], *rest[:2], dtype=torch.uint8)


def _check_roi_align(features: list[Tensor], rois: Tensor, levels: Any, scales: list[float], *rest: Any) -> None:
    op, (height, width, _, _, factors, zero_points, zero_point) = "int8_roi_align", rest
    if not 0 < len(features) == len(scales) == len(factors) == len(zero_points):
        raise RuntimeError(f"{op}: features, scales, factors and zero_points must have one entry for each level.")
    named = {f"features[{level}]": tensor for level, tensor in enumerate(features)}
    for name, tensor in named.items():
        check_shape(op, name, tensor, (*features[0].shape[:2], "H", "W"))
        check_dtype(op, name, tensor, torch.uint8)
    check_shape(op, "rois", rois, ("K", 5), ROI_ADVICE)
    check_dtype(op, "rois", rois, torch.float32)
    if levels is not None:
        check_shape(op, "levels", levels, rois.shape[:1], ", one for each RoI")
        check_dtype(op, "levels", levels, torch.int64)
    check_same_device(op, **named, rois=rois, levels=levels)
    check_at_least(op, 1, pooled_height=height, pooled_width=width)
    _check_bytes(op, zero_point=zero_point)


OPS = (
    OpDefinition(
        name="detops::int8_convolution",
        schema="(Tensor input, Tensor weight, Tensor scale, Tensor shift, Tensor? residual, float residual_scale, "
        "int[2] window, int[2] stride, int[2] padding, int[2] dilation, int pad_value, float low, float high, "
        "ScalarType dtype) -> Tensor",
        check=_check_convolution,
        fake=_fake_convolution,
        decomposition="int8",
        cpp="int8",
        header="int8_convolution.h",
    ),
    OpDefinition(
        name="detops::int8_roi_align",
        schema="(Tensor[] features, Tensor rois, Tensor? levels, float[] scales, int pooled_height, int pooled_width, "
        "int sampling_ratio, bool aligned, float[] factors, int[] zero_points, int zero_point) -> Tensor",
        check=_check_roi_align,
        fake=_fake_roi_align,
        decomposition="int8",
        cpp="int8",
        header="int8_roi_align.h",
    ),
)
