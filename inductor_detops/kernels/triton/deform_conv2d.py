"""Deformable convolution: bilinear sampling into columns, with the matrix products left to ATen.

Columns are [channel, tap, output pixel of the whole batch] in fp32 or fp64. A program takes one tap of one offset group
at 16 or more output pixels, works out their positions once, and walks the group's channels. Forward it reads four cells
and writes one element of the columns for each channel and pixel. Backward it reads that element's gradient and the
four cells, adds to those cells' gradients, and sums over the channels for the gradients of the offsets and the mask.

Sharing: an element of the columns, and of the offsets' and the mask's gradients, belongs to one program. Programs meet
only in atomic additions to the input's zeroed gradient, which none of them reads.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import store_rounded, sum_channels, tile_axes, tile_shape
from .host import Host
from .rois import offsets

aten = torch.ops.aten


@triton.jit
def _cell_before(position, size):
    # The cell at or before a position, whether it and the next are on the map, and the share of the next.
    near = (position >= -1) & (position < size)
    low = tl.floor(tl.where(near, position, 0))
    share = tl.where(near | (position != position), position - low, 0)  # NaN spreads, as in the reference.
    cell = low.to(tl.int64)
    return cell, near & (cell >= 0) & (cell < size), near & (cell + 1 < size), share


@triton.jit
def detops_deform_sample(
    maps, maps_s0, maps_s1, maps_s2, maps_s3, shift, shift_s0, shift_s1, shift_s2, shift_s3,
    mask, mask_s0, mask_s1, mask_s2, mask_s3, columns,
    maps_grad, maps_grad_s0, maps_grad_s1, maps_grad_s2, maps_grad_s3, shift_grad, mask_grad,
    pixels, height, width, out_height, out_width, kernel_height, kernel_width, offset_groups, group_channels,
    stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = columns.dtype.element_ty
    program, taps = tl.program_id(0).to(tl.int64), kernel_height * kernel_width
    sample = program % (offset_groups * taps)  # The channel of the mask.
    tap = sample % taps
    lane, row = tile_axes(CHANNELS, ROWS)
    pixel = program // (offset_groups * taps) * ROWS + row
    listed = pixel < pixels
    image, out_y, out_x = pixel // out_width // out_height, pixel // out_width % out_height, pixel % out_width

    along_y = shift + offsets(image, 2 * sample, out_y, out_x, shift_s0, shift_s1, shift_s2, shift_s3)
    y = (out_y * stride_y - pad_y + tap // kernel_width * dilation_y).to(dtype)
    x = (out_x * stride_x - pad_x + tap % kernel_width * dilation_x).to(dtype)
    top, has_top, has_bottom, down = _cell_before(y + tl.load(along_y, listed, other=0).to(dtype), height)
    left, has_left, has_right, across = _cell_before(x + tl.load(along_y + shift_s1, listed, other=0).to(dtype), width)
    if mask is not None:
        at = offsets(image, sample, out_y, out_x, mask_s0, mask_s1, mask_s2, mask_s3)
        modulation = tl.load(mask + at, listed, other=0).to(dtype)
    else:
        modulation = tl.full(row.shape, 1, dtype)

    by_y = tl.zeros((lane + row).shape, dtype)
    by_x, by_mask = by_y, by_y
    for first in range(0, group_channels, CHANNELS):
        member = first + lane
        channel = sample // taps * group_channels + member
        active = listed & (member < group_channels)
        upper, lower = active & has_top, active & has_bottom
        cell = maps + offsets(image, channel, top, left, maps_s0, maps_s1, maps_s2, maps_s3)
        top_left = tl.load(cell, upper & has_left, other=0).to(dtype)
        top_right = tl.load(cell + maps_s3, upper & has_right, other=0).to(dtype)
        bottom_left = tl.load(cell + maps_s2, lower & has_left, other=0).to(dtype)
        bottom_right = tl.load(cell + maps_s2 + maps_s3, lower & has_right, other=0).to(dtype)
        above = (1 - across) * top_left + across * top_right
        below = (1 - across) * bottom_left + across * bottom_right
        value = (1 - down) * above + down * below
        element = columns + (channel * taps + tap) * pixels + pixel
        if maps_grad is None:
            tl.store(element, value * modulation, active)
        else:
            incoming = tl.load(element, active, other=0)
            by_mask += incoming * value
            incoming *= modulation
            by_y += incoming * (below - above)
            by_x += incoming * ((1 - down) * (top_right - top_left) + down * (bottom_right - bottom_left))
            at_top = maps_grad + offsets(
                image, channel, top, left, maps_grad_s0, maps_grad_s1, maps_grad_s2, maps_grad_s3
            )
            at_bottom = at_top + maps_grad_s2
            tl.atomic_add(at_top, incoming * ((1 - down) * (1 - across)), upper & has_left, sem="relaxed")
            tl.atomic_add(at_top + maps_grad_s3, incoming * ((1 - down) * across), upper & has_right, sem="relaxed")
            tl.atomic_add(at_bottom, incoming * (down * (1 - across)), lower & has_left, sem="relaxed")
            tl.atomic_add(at_bottom + maps_grad_s3, incoming * (down * across), lower & has_right, sem="relaxed")

    if maps_grad is not None:
        # These two gradients are contiguous.
        plane = image * offset_groups * taps + sample
        by_y, by_x = sum_channels(by_y), sum_channels(by_x)
        store_rounded(shift_grad + (2 * plane * out_height + out_y) * out_width + out_x, by_y, listed)
        store_rounded(shift_grad + ((2 * plane + 1) * out_height + out_y) * out_width + out_x, by_x, listed)
        if mask is not None:
            store_rounded(mask_grad + (plane * out_height + out_y) * out_width + out_x, sum_channels(by_mask), listed)


class _Convolution:
    """The sizes of one call, and the steps that both directions take."""

    def __init__(self, host: Host, maps: Any, weight: Any, shift: Any, mask: Any, *options: Any) -> None:
        *steps, self.groups, offset_groups, use_mask = options
        self.host, self.weight, self.dtype = host, weight, compute_dtype(maps, weight, shift)
        images, channels, height, width = host.shape(maps)
        filters, group_inputs, kernel_height, kernel_width = host.shape(weight)
        out_height, out_width = host.shape(shift)[2:]
        self.pixels = images * out_height * out_width
        self.by_filter = [filters, images, out_height, out_width]
        self.group_filters = host.floor_div(filters, self.groups)
        self.depth = group_inputs * kernel_height * kernel_width
        self.samples = offset_groups * kernel_height * kernel_width
        self.arguments = dict(
            zip(("stride_y", "stride_x", "pad_y", "pad_x", "dilation_y", "dilation_x"), steps, strict=True),
            maps=maps, shift=shift, mask=mask if use_mask else None, pixels=self.pixels, height=height, width=width,
            out_height=out_height, out_width=out_width, kernel_height=kernel_height, kernel_width=kernel_width,
            offset_groups=offset_groups, group_channels=host.floor_div(channels, offset_groups),
        )  # fmt: skip

    def launch(self, writes: list[str], **buffers: Any) -> None:
        tile = tile_shape(self.arguments["group_channels"])
        tile["ROWS"] //= 2  # The backward holds three sums and four corners for each element.
        programs = self.host.ceil_div(self.pixels, tile["ROWS"]) * self.samples
        self.host.launch(detops_deform_sample, programs, writes=writes, **self.arguments, **buffers, **tile)

    def columns(self) -> Any:
        columns = self.host.empty([self.groups, self.depth, self.pixels], self.dtype)
        self.launch(["columns"], columns=columns, maps_grad=None, shift_grad=None, mask_grad=None)
        return columns

    def by_group(self, tensor: Any, width: Any) -> Any:
        """A tensor whose first axis is the filters, as one matrix a group."""
        wide = self.host.cast(tensor, self.dtype)
        return self.host.call(aten.reshape.default, wide, [self.groups, self.group_filters, width])


def deform_conv2d(host: Host, maps: Any, weight: Any, shift: Any, mask: Any, bias: Any, *options: Any) -> Any:
    convolution = _Convolution(host, maps, weight, shift, mask, *options)
    products = host.call(aten.bmm.default, convolution.by_group(weight, convolution.depth), convolution.columns())
    products = host.call(aten.reshape.default, products, convolution.by_filter)
    bias = host.call(aten.reshape.default, host.cast(bias, convolution.dtype), [convolution.by_filter[0], 1, 1])
    output = host.call(aten.add.Tensor, host.call(aten.permute.default, products, [1, 0, 2, 3]), bias)
    return host.cast(output, maps.dtype)


def deform_conv2d_backward(
    host: Host, grad: Any, maps: Any, weight: Any, shift: Any, mask: Any, bias: Any, *options: Any
) -> tuple[Any, ...]:
    convolution = _Convolution(host, maps, weight, shift, mask, *options)

    def transposed(matrices: Any) -> Any:
        return host.call(aten.permute.default, matrices, [0, 2, 1])

    incoming = convolution.by_group(host.call(aten.permute.default, grad, [1, 0, 2, 3]), convolution.pixels)
    weight_grad = host.call(aten.bmm.default, incoming, transposed(convolution.columns()))
    weight_grad = host.call(aten.reshape.default, weight_grad, list(host.shape(weight)))
    bias_grad = host.call(aten.sum.dim_IntList, host.cast(grad, convolution.dtype), [0, 2, 3])

    columns_grad = host.call(aten.bmm.default, transposed(convolution.by_group(weight, convolution.depth)), incoming)
    use_mask = options[-1]
    maps_grad = host.zeros(host.shape(maps), convolution.dtype)
    shift_grad = host.empty(host.shape(shift), shift.dtype)
    mask_grad = (host.empty if use_mask else host.zeros)(host.shape(mask), mask.dtype)
    grads = {"maps_grad": maps_grad, "shift_grad": shift_grad, "mask_grad": mask_grad if use_mask else None}
    convolution.launch(list(grads), columns=host.contiguous(columns_grad), **grads)
    weight_grad, bias_grad = host.cast(weight_grad, weight.dtype), host.cast(bias_grad, bias.dtype)
    return host.cast(maps_grad, maps.dtype), weight_grad, shift_grad, mask_grad, bias_grad
