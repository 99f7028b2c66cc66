"""Deformable convolution on its C++ kernels."""

from typing import Any

from .._compat.inductor import V, lowering
from .buffers import dense, either_dense, new_buffer
from .cpp_call import Out, call_cpp


def deform_conv2d(input: Any, weight: Any, offset: Any, mask: Any, bias: Any, *rest: Any) -> Any:
    *options, use_mask = rest
    size = [input.get_size()[0], weight.get_size()[0], *offset.get_size()[2:]]
    output = new_buffer(input, size, channels_last=V.graph.layout_opt)
    inputs = (dense(input, channels_last=True), weight, offset, mask if use_mask else None)
    call_cpp("deform_conv2d.h", "deform_conv2d", *inputs, bias, options, Out(output))
    return output


def deform_conv2d_backward(grad: Any, input: Any, weight: Any, offset: Any, mask: Any, bias: Any, *rest: Any) -> Any:
    *options, use_mask = rest
    grads = [
        new_buffer(input, input.get_size(), channels_last=V.graph.layout_opt),
        new_buffer(weight, weight.get_size()),
        new_buffer(offset, offset.get_size()),
        new_buffer(mask, mask.get_size()) if use_mask else None,
        new_buffer(bias, bias.get_size()),
    ]
    inputs = (either_dense(grad), dense(input, channels_last=True), weight, offset, mask if use_mask else None)
    outputs = (None if buffer is None else Out(buffer) for buffer in grads)
    call_cpp("deform_conv2d.h", "deform_conv2d_backward", *inputs, options, *outputs)
    if not use_mask:
        grads[3] = lowering.full(mask.get_size(), 0, dtype=mask.get_dtype(), device=mask.get_device())
    return tuple(grads)
