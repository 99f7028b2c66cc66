"""Rows for deform_conv2d and its backward op."""

import torch

from .draw import geometry_dtypes, laid_out, other_dtype
from .table import OpInfo, torchvision_op, upcast, wrong_dtype, wrong_shape


def _backward_samples(draw, dtype):
    geometry = geometry_dtypes(dtype)
    # Channels in and out, then groups and offset groups. A spread of 0 puts every sample on a pixel.
    for batch_size, channels, groups, kernel, stride, pad, dilation, use_mask, spread, layout, offset_dtype in [
        (2, (4, 2), (2, 2), (3, 2), (2, 1), (1, 0), (1, 2), True, 1.0, "contiguous", next(geometry)),
        (2, (37, 11), (1, 1), (3, 3), (1, 1), (1, 1), (1, 1), True, 2.0, "channels_last", next(geometry)),
        (3, (18, 9), (3, 2), (2, 3), (1, 2), (2, 1), (2, 1), False, 8.0, "strided", next(geometry)),
        (1, (6, 34), (2, 6), (1, 1), (1, 1), (0, 0), (1, 1), True, 1.0, "offset", next(geometry)),
        (1, (5, 5), (5, 1), (3, 3), (1, 1), (1, 1), (1, 1), False, 0.0, "contiguous", next(geometry)),
        (2, (64, 3), (1, 4), (1, 5), (3, 2), (0, 3), (1, 1), True, 1.0, "contiguous", other_dtype(dtype)),
        (0, (4, 2), (1, 1), (3, 3), (1, 1), (1, 1), (1, 1), True, 1.0, "contiguous", next(geometry)),
    ]:
        size = (5, 6) if channels[0] == 4 else (draw.integer(6, 11), draw.integer(7, 13))
        out_size = [(size[i] + 2 * pad[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in (0, 1)]
        taps = groups[1] * kernel[0] * kernel[1]
        # torchvision passes this placeholder when there is no mask.
        mask = draw.uniform(batch_size, taps, *out_size) if use_mask else torch.zeros(batch_size, 1)
        yield (
            laid_out(draw.normal(batch_size, channels[1], *out_size), dtype, layout),
            laid_out(draw.normal(batch_size, channels[0], *size), dtype, layout),
            laid_out(draw.normal(channels[1], channels[0] // groups[0], *kernel) / 4, dtype, layout),
            laid_out(draw.normal(batch_size, 2 * taps, *out_size) * spread, offset_dtype, layout),
            laid_out(mask, dtype, layout),
            laid_out(draw.normal(channels[1]), dtype, layout),
            *(*stride, *pad, *dilation, *groups, use_mask),
        )


def _samples(draw, dtype):
    return (arguments[1:] for arguments in _backward_samples(draw, dtype))


def _reference(*arguments):
    return torchvision_op("deform_conv2d")(*upcast(*arguments[:5]), *arguments[5:]).to(arguments[0].dtype)


def _backward_reference(*arguments):
    grads = torchvision_op("_deform_conv2d_backward")(*upcast(*arguments[:6]), *arguments[6:])
    if not len(arguments[0]):
        # With no images torchvision returns ones for the bias, though a sum over nothing is zero.
        grads = [torch.zeros_like(grad) for grad in grads]
    return tuple(grad.to(tensor.dtype) for grad, tensor in zip(grads, arguments[1:6], strict=True))


def _faults(input, weight, offset, mask, bias, *_):
    yield wrong_shape(0, "input", input[0], "N,C,H,W")
    yield wrong_dtype(0, "input", input.long())
    yield wrong_shape(1, "weight", weight[:, 1:], "2,2,3,2")
    yield wrong_shape(2, "offset", offset[:, 1:], "2,24,3,4")
    yield wrong_shape(2, "offset", offset[:, :, 1:], "2,24,3,4")
    yield wrong_shape(3, "mask", mask[..., 1:], "2,12,3,4")
    yield wrong_shape(4, "bias", bias[1:], 2)
    yield {5: 0}, "stride_h is 0, but must be at least 1"
    yield {12: 3}, "the channel count of input is 4, but must be a multiple of offset_groups"


def _backward_faults(grad, *arguments):
    yield wrong_shape(0, "grad", grad[..., 1:], "2,2,3,4")
    for changes, message in _faults(*arguments):
        yield {index + 1: value for index, value in changes.items()}, message


OPS = (
    OpInfo("torchvision::deform_conv2d", _samples, _reference, _faults, (0, 1, 2, 3, 4)),
    OpInfo(
        "torchvision::_deform_conv2d_backward",
        _backward_samples,
        _backward_reference,
        _backward_faults,
        (0, 1, 2, 3, 4, 5),
    ),
)
