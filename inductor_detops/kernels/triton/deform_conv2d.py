"""Deformable convolution, with the sampling fused into the matrix products, so that no columns are stored.

The input, the weights and the incoming gradient are read channels-last, and copied if they are not. A tile of pixels
lies in one image. There are three kernels:

- Forward, a program owns filters by pixels of the output. For each tap it works out the pixels' positions once, samples
  a block of channels at a time, and multiplies the weights by that.
- For the weights' gradient it owns filters by channels of one tap, and walks a span of pixels in the same way.
- For the other gradients it owns one tap of one offset group at some pixels. It multiplies their gradient by the
  weights, adds that to each pixel's four cells, and sums it against those cells for the offsets and the mask.

Exactness: positions, samples and sums are in fp32 or fp64. Half-precision models multiply in their own dtype, with each
sample as the sum of a high and a low part: rounded once, it would cost the result many units in the last place wherever
terms cancel. fp32 follows torch's TF32 setting.

Sharing: forward, none. Backward, programs meet only in atomic additions to the zeroed gradients of the input and of the
weights, which none of them reads.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import HALF, compute_dtype
from .common import add_product, fitted, store_rounded
from .host import Host, Tunable
from .rois import offsets

_LEAST = 16  # The shortest side that tl.dot takes on every target.


@triton.jit
def _cell_before(position, size):
    # The cell at or before a position, whether it and the next are on the map, and the share of the next.
    near = (position >= -1) & (position < size)
    low = tl.floor(tl.where(near, position, 0))
    share = tl.where(near | (position != position), position - low, 0)  # NaN spreads, as in the reference.
    cell = low.to(tl.int64)
    return cell, near & (cell >= 0) & (cell < size), near & (cell + 1 < size), share


@triton.jit
def _locate(shift, shift_s, mask, mask_s, geometry, image, sample, pixel, dtype: tl.constexpr, AXIS: tl.constexpr):
    # Where one tap of one offset group, which `sample` numbers, reads for a vector of pixels: down, across, and its
    # modulation. The results have a new `AXIS` for the channels.
    height, width, pixels, out_width, taps, kernel_width, stride, pad, dilation = geometry
    out_y, out_x, tap, listed = pixel // out_width, pixel % out_width, sample % taps, pixel < pixels
    along_y = shift + offsets(image, 2 * tl.cast(sample, tl.int64), out_y, out_x, *shift_s)
    y = (out_y * stride[0] - pad[0] + tap // kernel_width * dilation[0]).to(dtype)
    x = (out_x * stride[1] - pad[1] + tap % kernel_width * dilation[1]).to(dtype)
    y = tl.expand_dims(y + tl.load(along_y, listed, other=0).to(dtype), AXIS)
    x = tl.expand_dims(x + tl.load(along_y + shift_s[1], listed, other=0).to(dtype), AXIS)
    if mask is not None:
        at = offsets(image, tl.cast(sample, tl.int64), out_y, out_x, *mask_s)
        modulation = tl.expand_dims(tl.load(mask + at, listed, other=0).to(dtype), AXIS)
    else:
        modulation = tl.full(y.shape, 1, dtype)
    return _cell_before(y, height), _cell_before(x, width), modulation


@triton.jit
def _sample(maps, image, channel, active, rows, columns, modulation, height, width, channels):
    cell = maps + ((image * height + rows[0]) * width + columns[0]) * channels + channel
    value = tl.zeros(cell.shape, modulation.dtype)
    for i in tl.static_range(2):
        for j in tl.static_range(2):
            share = (rows[3] if i else 1 - rows[3]) * (columns[3] if j else 1 - columns[3])
            corner = cell + (tl.full((), i, tl.int64) * width + j) * channels
            found = tl.load(corner, active & (rows[1 + i] & columns[1 + j]), other=0)
            value = add_product(value, found, share * modulation)
    return value


@triton.jit
def _multiply(first, second, sums, TF32: tl.constexpr):
    # Given no precision, Triton takes TF32 where the GPU has it.
    return tl.dot(first, second, sums, input_precision=None if TF32 else "ieee", out_dtype=sums.dtype)


@triton.jit
def _multiply_samples(matrix, samples, sums, TF32: tl.constexpr):
    if matrix.dtype != samples.dtype:
        # An infinite high part would leave NaN for the low one.
        LARGEST: tl.constexpr = 65504.0 if matrix.dtype == tl.float16 else 3.3e38
        high = tl.minimum(tl.maximum(samples, -LARGEST), LARGEST).to(matrix.dtype)
        sums = _multiply(matrix, (samples - high.to(samples.dtype)).to(matrix.dtype), sums, TF32)
        samples = high
    return _multiply(matrix, samples, sums, TF32)


@triton.jit
def _overlapping(part, parts, other_parts):
    # The channels are divided in two ways. The range of the other's parts that meet this part of the one.
    return part * other_parts // parts, ((part + 1) * other_parts + parts - 1) // parts


@triton.jit
def _shared_channels(group, group_channels, offset_group, offset_channels):
    first = tl.maximum(group * group_channels, offset_group * offset_channels)
    return first, tl.minimum((group + 1) * group_channels, (offset_group + 1) * offset_channels)


@triton.jit
def detops_deform_conv(
    maps, weight, shift, shift_s0, shift_s1, shift_s2, shift_s3, mask, mask_s0, mask_s1, mask_s2, mask_s3,
    bias, bias_s0, output, output_s0, output_s1, output_s3,
    channels, groups, group_channels, group_filters, offset_groups, offset_channels, pixels,
    height, width, out_width, taps, kernel_width, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x,
    TF32: tl.constexpr, FILTERS: tl.constexpr, CHANNELS: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = tl.float64 if weight.dtype.element_ty == tl.float64 else tl.float32
    stride, pad, dilation = (stride_y, stride_x), (pad_y, pad_x), (dilation_y, dilation_x)
    geometry = height, width, pixels, out_width, taps, kernel_width, stride, pad, dilation
    shift_s, mask_s = (shift_s0, shift_s1, shift_s2, shift_s3), (mask_s0, mask_s1, mask_s2, mask_s3)
    program = tl.program_id(0)
    filter_blocks, pixel_blocks = (group_filters + FILTERS - 1) // FILTERS, (pixels + PIXELS - 1) // PIXELS
    member = program % filter_blocks * FILTERS + tl.arange(0, FILTERS)[:, None]
    group, tile = program // filter_blocks % groups, program // filter_blocks // groups
    pixel, image = tile % pixel_blocks * PIXELS + tl.arange(0, PIXELS), (tile // pixel_blocks).to(tl.int64)
    filter, is_filter, listed = (
        group.to(tl.int64) * group_filters + member,
        member < group_filters,
        pixel[None, :] < pixels,
    )

    sums = tl.zeros((FILTERS, PIXELS), dtype)
    first_group, end_group = _overlapping(group, groups, offset_groups)
    for sample in range(first_group * taps, end_group * taps):
        rows, columns, modulation = _locate(shift, shift_s, mask, mask_s, geometry, image, sample, pixel, dtype, 0)
        first, end = _shared_channels(group, group_channels, sample // taps, offset_channels)
        weights = weight + (filter * taps + sample % taps - group) * group_channels
        for start in tl.range(first, end, CHANNELS, num_stages=1):
            down, across = start + tl.arange(0, CHANNELS)[:, None], start + tl.arange(0, CHANNELS)[None, :]
            active = listed & (down < end)
            samples = _sample(maps, image, down, active, rows, columns, modulation, height, width, channels)
            factors = tl.load(weights + across, is_filter & (across < end), other=0)
            sums = _multiply_samples(factors, samples, sums, TF32)

    sums += tl.load(bias + filter * bias_s0, is_filter, other=0).to(dtype)
    element = image * output_s0 + filter * output_s1 + pixel[None, :].to(tl.int64) * output_s3
    store_rounded(output + element, sums, is_filter & listed)


@triton.jit
def detops_deform_weight_grad(
    maps, grad, shift, shift_s0, shift_s1, shift_s2, shift_s3, mask, mask_s0, mask_s1, mask_s2, mask_s3, weight_grad,
    channels, filters, groups, group_channels, group_filters, offset_channels, pixels,
    height, width, out_width, taps, kernel_width, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x,
    TF32: tl.constexpr, FILTERS: tl.constexpr, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = weight_grad.dtype.element_ty
    stride, pad, dilation = (stride_y, stride_x), (pad_y, pad_x), (dilation_y, dilation_x)
    geometry = height, width, pixels, out_width, taps, kernel_width, stride, pad, dilation
    shift_s, mask_s = (shift_s0, shift_s1, shift_s2, shift_s3), (mask_s0, mask_s1, mask_s2, mask_s3)
    filter_blocks, spans = (group_filters + FILTERS - 1) // FILTERS, (pixels + SPAN - 1) // SPAN
    channel_blocks = (group_channels + CHANNELS - 1) // CHANNELS
    rest = tl.program_id(0)
    member, rest = rest % filter_blocks * FILTERS + tl.arange(0, FILTERS)[:, None], rest // filter_blocks
    tap, rest = rest % taps, rest // taps
    block, rest = rest % channel_blocks, rest // channel_blocks
    group, rest = rest % groups, rest // groups
    first_pixel, image = rest % spans * SPAN, (rest // spans).to(tl.int64)
    filter, is_filter = group.to(tl.int64) * group_filters + member, member < group_filters
    first = group * group_channels + block * CHANNELS
    channel, end = first + tl.arange(0, CHANNELS)[None, :], tl.minimum(first + CHANNELS, (group + 1) * group_channels)
    grads = grad + image * pixels * filters + filter

    for offset_group in range(first // offset_channels, (end + offset_channels - 1) // offset_channels):
        low, high = _shared_channels(group, group_channels, offset_group, offset_channels)
        sample, is_channel = offset_group * taps + tap, (channel >= low) & (channel < high)
        sums = tl.zeros((FILTERS, CHANNELS), dtype)
        for start in tl.range(first_pixel, tl.minimum(first_pixel + SPAN, pixels), PIXELS, num_stages=1):
            pixel = start + tl.arange(0, PIXELS)
            active, across = (pixel[:, None] < pixels) & is_channel, pixel[None, :]
            rows, columns, modulation = _locate(shift, shift_s, mask, mask_s, geometry, image, sample, pixel, dtype, 1)
            samples = _sample(maps, image, channel, active, rows, columns, modulation, height, width, channels)
            incoming = tl.load(grads + tl.cast(across, tl.int64) * filters, is_filter & (across < pixels), other=0)
            sums = _multiply_samples(incoming, samples, sums, TF32)
        element = (filter * taps + tap - group) * group_channels + channel
        tl.atomic_add(weight_grad + element, sums, is_filter & is_channel, sem="relaxed")


@triton.jit
def detops_deform_input_grad(
    maps, weight, grad, shift, shift_s0, shift_s1, shift_s2, shift_s3, mask, mask_s0, mask_s1, mask_s2, mask_s3,
    maps_grad, shift_grad, mask_grad,
    channels, filters, groups, group_channels, group_filters, offset_groups, offset_channels, pixels,
    height, width, out_width, taps, kernel_width, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x,
    TF32: tl.constexpr, FILTERS: tl.constexpr, CHANNELS: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    # A tile is corners by pixels by channels, so that a product changes its layout once for all four corners.
    dtype: tl.constexpr = maps_grad.dtype.element_ty
    stride, pad, dilation = (stride_y, stride_x), (pad_y, pad_x), (dilation_y, dilation_x)
    geometry = height, width, pixels, out_width, taps, kernel_width, stride, pad, dilation
    shift_s, mask_s = (shift_s0, shift_s1, shift_s2, shift_s3), (mask_s0, mask_s1, mask_s2, mask_s3)
    samples, pixel_blocks = offset_groups * taps, (pixels + PIXELS - 1) // PIXELS
    sample, tile = tl.program_id(0) % samples, tl.program_id(0) // samples
    pixel, image = tile % pixel_blocks * PIXELS + tl.arange(0, PIXELS), (tile // pixel_blocks).to(tl.int64)
    rows, columns, modulation = _locate(shift, shift_s, mask, mask_s, geometry, image, sample, pixel, dtype, 1)
    pixel, listed = pixel[:, None], pixel[:, None] < pixels
    i, j = tl.arange(0, 4)[:, None, None] // 2, tl.arange(0, 4)[:, None, None] % 2
    on_map = listed & tl.where(i == 1, rows[2], rows[1]) & tl.where(j == 1, columns[2], columns[1])
    share_y, share_x = tl.where(i == 1, rows[3], 1 - rows[3]), tl.where(j == 1, columns[3], 1 - columns[3])
    cell = ((image * height + rows[0] + i) * width + columns[0] + j) * channels
    grads, share = grad + (image * pixels + pixel) * filters, share_y * share_x * modulation

    products = tl.zeros((4, PIXELS, CHANNELS), dtype)
    first_group, end_group = _overlapping(sample // taps, offset_groups, groups)
    for group in range(first_group, end_group):
        first, end = _shared_channels(group, group_channels, sample // taps, offset_channels)
        for start in range(first, end, CHANNELS):
            channel = start + tl.arange(0, CHANNELS)[None, :]
            incoming, end_filter = tl.zeros((PIXELS, CHANNELS), dtype), (group + 1) * group_filters
            for filter in tl.range(group * group_filters, end_filter, FILTERS, num_stages=1):
                down, across = filter + tl.arange(0, FILTERS)[:, None], filter + tl.arange(0, FILTERS)[None, :]
                factors = tl.load(grads + across, listed & (across < end_filter), other=0)
                element = (down.to(tl.int64) * taps + sample % taps - group) * group_channels + channel
                weights = tl.load(weight + element, (down < end_filter) & (channel < end), other=0)
                incoming = _multiply(factors, weights, incoming, TF32)
            active = on_map & (channel < end)
            products = add_product(products, tl.load(maps + cell + channel, active, other=0), incoming[None])
            tl.atomic_add(maps_grad + cell + channel, incoming * share, active, sem="relaxed")

    # These two gradients are contiguous.
    by_corner, plane = tl.sum(products, 2, keep_dims=True), image * samples + sample
    by_y, by_x = tl.sum(by_corner * share_x * (2 * i - 1), 0), tl.sum(by_corner * share_y * (2 * j - 1), 0)
    store_rounded(shift_grad + 2 * plane * pixels + pixel, by_y * modulation, listed)
    store_rounded(shift_grad + (2 * plane + 1) * pixels + pixel, by_x * modulation, listed)
    if mask is not None:
        store_rounded(mask_grad + plane * pixels + pixel, tl.sum(by_corner * share_y * share_x, 0), listed)


def _tunables(kernel: str, **values: tuple[int, ...]) -> dict[str, Tunable]:
    return {name: Tunable(f"{kernel}.{name.lower()}", listed) for name, listed in values.items()}


_FORWARD = _tunables(
    "deform_conv2d", FILTERS=(128, 64, 256), CHANNELS=(64, 32, 128), PIXELS=(64, 32, 128), warps=(8, 4)
)
_WEIGHT_GRAD = _tunables(
    "deform_conv2d_weight_grad",
    FILTERS=(128, 64, 256), CHANNELS=(64, 32, 128), PIXELS=(64, 32, 128), SPAN=(512, 256, 2048), warps=(8, 4),
)  # fmt: skip
_INPUT_GRAD = _tunables(
    "deform_conv2d_input_grad", FILTERS=(128, 64, 256), CHANNELS=(64, 32, 128), PIXELS=(16, 32), warps=(8, 4)
)


class _Convolution:
    """The sizes of one call, and the arguments that all three kernels take."""

    def __init__(self, host: Host, maps: Any, factors: list[Any], shift: Any, mask: Any, *options: Any) -> None:
        """``factors`` are the weights and, backward, the incoming gradient."""
        *steps, groups, offset_groups, use_mask = options
        self.host, self.dtype = host, compute_dtype(maps, factors[0], shift)
        in_half = self.dtype == torch.float32 and maps.dtype in HALF and all(t.dtype == maps.dtype for t in factors)
        self.factor_dtype = maps.dtype if in_half else self.dtype
        self.images, channels, height, width = host.shape(maps)
        filters, group_channels, kernel_height, kernel_width = host.shape(factors[0])
        out_height, out_width = host.shape(shift)[2:]
        allows_tf32 = host.device.type != "xpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.arguments: dict[str, Any] = dict(
            zip(("stride_y", "stride_x", "pad_y", "pad_x", "dilation_y", "dilation_x"), steps, strict=True),
            maps=host.channels_last(maps, maps.dtype), weight=host.channels_last(factors[0], self.factor_dtype),
            shift=shift, mask=mask if use_mask else None, channels=channels, filters=filters,
            groups=groups, group_channels=group_channels, group_filters=host.floor_div(filters, groups),
            offset_groups=offset_groups, offset_channels=host.floor_div(channels, offset_groups),
            pixels=out_height * out_width, height=height, width=width, out_width=out_width,
            taps=kernel_height * kernel_width, kernel_width=kernel_width,
            TF32=allows_tf32 and self.factor_dtype == torch.float32,
        )  # fmt: skip

    def tile(self, tunables: dict[str, Tunable], summed: str) -> dict[str, Any]:
        """``summed`` is the axis that the product sums over. Its listed sides are for half precision."""
        tile = {name: self.host.tuned(parameter) for name, parameter in tunables.items()}
        if self.factor_dtype not in HALF:
            tile[summed] //= 2 if self.arguments["TF32"] else 4  # With no tensor cores, registers hold the factors.
        for name, size in [("FILTERS", "group_filters"), ("CHANNELS", "group_channels"), ("PIXELS", "pixels")]:
            tile[name] = fitted(self.arguments[size], _LEAST, tile[name])
        return tile

    def blocks(self, size: str, side: int) -> Any:
        return self.host.ceil_div(self.arguments[size], side)


def deform_conv2d(host: Host, maps: Any, weight: Any, shift: Any, mask: Any, bias: Any, *options: Any) -> Any:
    convolution = _Convolution(host, maps, [weight], shift, mask, *options)
    given, tile = convolution.arguments, convolution.tile(_FORWARD, "CHANNELS")
    size = [convolution.images, given["filters"], *host.shape(shift)[2:]]
    output = host.empty(size, maps.dtype, host.wants_channels_last())
    programs = convolution.images * convolution.blocks("pixels", tile["PIXELS"])
    programs *= given["groups"] * convolution.blocks("group_filters", tile["FILTERS"])
    host.launch(detops_deform_conv, programs, writes=["output"], bias=bias, output=output, **given, **tile)
    return output


def deform_conv2d_backward(
    host: Host, grad: Any, maps: Any, weight: Any, shift: Any, mask: Any, bias: Any, *options: Any
) -> tuple[Any, ...]:
    convolution = _Convolution(host, maps, [weight, grad], shift, mask, *options)
    given = {**convolution.arguments, "grad": host.channels_last(grad, convolution.factor_dtype)}

    weight_grad = host.zeros(host.shape(weight), convolution.dtype, channels_last=True)
    tile = convolution.tile(_WEIGHT_GRAD, "PIXELS")
    programs = convolution.images * convolution.blocks("pixels", tile["SPAN"]) * given["groups"] * given["taps"]
    programs *= convolution.blocks("group_channels", tile["CHANNELS"])
    programs *= convolution.blocks("group_filters", tile["FILTERS"])
    host.launch(detops_deform_weight_grad, programs, writes=["weight_grad"], weight_grad=weight_grad, **given, **tile)

    use_mask = options[-1]
    maps_grad = host.zeros(host.shape(maps), convolution.dtype, channels_last=True)
    shift_grad = host.empty(host.shape(shift), shift.dtype)
    mask_grad = (host.empty if use_mask else host.zeros)(host.shape(mask), mask.dtype)
    grads = {"maps_grad": maps_grad, "shift_grad": shift_grad, "mask_grad": mask_grad if use_mask else None}
    tile = convolution.tile(_INPUT_GRAD, "FILTERS")
    programs = convolution.images * convolution.blocks("pixels", tile["PIXELS"])
    programs *= given["offset_groups"] * given["taps"]
    host.launch(detops_deform_input_grad, programs, writes=list(grads), **grads, **given, **tile)

    bias_grad = host.call(torch.ops.aten.sum.dim_IntList, host.cast(grad, convolution.dtype), [0, 2, 3])
    weight_grad, bias_grad = host.cast(weight_grad, weight.dtype), host.cast(bias_grad, bias.dtype)
    return host.cast(maps_grad, maps.dtype), weight_grad, shift_grad, mask_grad, bias_grad
