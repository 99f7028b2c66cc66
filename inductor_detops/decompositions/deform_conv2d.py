"""Deformable convolution: bilinear samples at the shifted taps, then the matrix product of an ordinary convolution.

Samples are laid out [N, G, C / G, S], for G offset groups and S = kernel taps times output pixels. Both directions are
differentiable in every tensor, which gives the op its second derivative.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from .precision import as_result, matmul


class _Corner(NamedTuple):
    """One of the four pixels around each sample. The tensors broadcast against the samples."""

    pixel: Tensor
    weight: Tensor
    slope_y: Tensor  # the derivatives of the weight by the offsets
    slope_x: Tensor


def deform_conv2d(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any) -> Tensor:
    *window, groups, offset_groups, use_mask = options
    dtype = compute_dtype(input, weight, offset, bias, *([mask] if use_mask else []))
    y, x = _positions(offset.to(dtype), weight, window)
    planes = _planes(input.to(dtype), offset_groups)
    samples = planes.new_zeros(())
    for corner in _corners(y, x, input, offset_groups):
        samples = samples + planes.gather(3, corner.pixel) * corner.weight
    if use_mask:
        samples = samples * mask.to(dtype).reshape(y.shape)

    output = matmul(_filters(weight.to(dtype), groups), _columns(samples, weight, offset, groups))
    output = output.view(weight.shape[0], input.shape[0], *offset.shape[2:]).transpose(0, 1)
    return as_result(output + bias.to(dtype)[:, None, None], input.dtype)


def deform_conv2d_backward(grad: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    offset, mask, bias, *window, groups, offset_groups, use_mask = rest
    dtype = compute_dtype(grad, input, weight, offset, bias, *([mask] if use_mask else []))
    y, x = _positions(offset.to(dtype), weight, window)
    planes = _planes(input.to(dtype), offset_groups)
    modulation = mask.to(dtype).reshape(y.shape) if use_mask else planes.new_ones(())
    batch_size, out_channels, out_height, out_width = grad.shape
    taps, pixels = weight.shape[2] * weight.shape[3], out_height * out_width

    grad_rows = grad.to(dtype).transpose(0, 1).reshape(groups, out_channels // groups, batch_size * pixels)
    grad_columns = matmul(_filters(weight.to(dtype), groups).transpose(1, 2), grad_rows)
    grad_columns = grad_columns.view(input.shape[1] * taps, batch_size, pixels).transpose(0, 1)
    grad_modulated = grad_columns.reshape(*planes.shape[:3], taps * pixels)
    grad_samples = grad_modulated * modulation

    samples = grad_y = grad_x = planes.new_zeros(())
    grad_planes = torch.zeros_like(planes)
    for corner in _corners(y, x, input, offset_groups):
        values = planes.gather(3, corner.pixel)
        samples = samples + values * corner.weight
        grad_planes = grad_planes.scatter_add(3, corner.pixel, grad_samples * corner.weight)
        grad_corner_weight = (grad_samples * values).sum(2, keepdim=True)
        grad_y = grad_y + grad_corner_weight * corner.slope_y
        grad_x = grad_x + grad_corner_weight * corner.slope_x

    grad_weight = matmul(grad_rows, _columns(samples * modulation, weight, offset, groups).transpose(1, 2))
    grad_offset = torch.stack([part.reshape(batch_size, offset_groups * taps, pixels) for part in (grad_y, grad_x)], 2)
    grad_mask = (grad_modulated * samples).sum(2) if use_mask else torch.zeros_like(mask)
    return (
        as_result(grad_planes[..., :-1].reshape(input.shape), input.dtype),
        as_result(grad_weight.reshape(weight.shape), weight.dtype),
        as_result(grad_offset.reshape(offset.shape), offset.dtype),
        as_result(grad_mask.reshape(mask.shape), mask.dtype),
        as_result(grad.to(dtype).sum((0, 2, 3)), bias.dtype),
    )


def _positions(offset: Tensor, weight: Tensor, window: list[int]) -> tuple[Tensor, Tensor]:
    """Where each sample is taken: y and x, both [N, G, 1, S]."""
    stride, pad, dilation = window[:2], window[2:4], window[4:]
    batch_size, channels, out_height, out_width = offset.shape
    kernel_height, kernel_width = weight.shape[2:]
    groups = channels // (2 * kernel_height * kernel_width)

    def undeformed(axis: int) -> Tensor:
        tap = torch.arange(weight.shape[2 + axis], device=offset.device)[:, None] * dilation[axis]
        return tap + torch.arange(offset.shape[2 + axis], device=offset.device) * stride[axis] - pad[axis]

    dy, dx = offset.reshape(batch_size, groups, kernel_height, kernel_width, 2, out_height, out_width).unbind(4)
    y = dy + undeformed(0)[:, None, :, None]
    x = dx + undeformed(1)[None, :, None, :]
    return y.flatten(2)[:, :, None], x.flatten(2)[:, :, None]


def _planes(input: Tensor, offset_groups: int) -> Tensor:
    """[N, G, C / G, H * W + 1]. The spare last pixel is zero and stands for all that are off the map."""
    batch_size, channels, height, width = input.shape
    planes = input.reshape(batch_size, offset_groups, channels // offset_groups, height * width)
    return torch.nn.functional.pad(planes, (0, 1))


def _corners(y: Tensor, x: Tensor, input: Tensor, offset_groups: int) -> Iterator[_Corner]:
    _, channels, height, width = input.shape
    for (row, on_y, weight_y, sign_y), (column, on_x, weight_x, sign_x) in product(
        _neighbours(y, height), _neighbours(x, width)
    ):
        pixel = torch.where(on_y & on_x, row * width + column, height * width)
        pixel = pixel.expand(-1, -1, channels // offset_groups, -1)
        yield _Corner(pixel, weight_y * weight_x, sign_y * weight_x, sign_x * weight_y)


def _neighbours(position: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
    """For the pixels before and after a position: the index, whether it is on the map, the weight and its slope."""
    position = position.clamp(min=-2).clamp(max=size + 1)  # an infinite offset is merely off the map
    low = position.detach().floor()
    for index, weight, sign in ((low, 1 - (position - low), -1), (low + 1, position - low, 1)):
        on_map = (index >= 0) & (index < size)
        yield torch.where(on_map, index, 0).long(), on_map, weight, sign


def _filters(weight: Tensor, groups: int) -> Tensor:
    """[groups, output channels of a group, its input channels times kernel taps]."""
    return weight.flatten(1).unflatten(0, (groups, weight.shape[0] // groups))


def _columns(samples: Tensor, weight: Tensor, offset: Tensor, groups: int) -> Tensor:
    """The samples as [groups, input channels of a group times kernel taps, N times output pixels]."""
    depth = weight.shape[1] * weight.shape[2] * weight.shape[3]
    columns = samples.reshape(offset.shape[0], groups, depth, offset.shape[2] * offset.shape[3])
    return columns.permute(1, 2, 0, 3).flatten(2)
