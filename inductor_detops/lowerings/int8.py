"""The ops of a quantised program. Their kernels read and write channels-last."""

from typing import Any

from .._compat.inductor import current_result
from .buffers import dense, new_buffer
from .cpp_call import Out, call_cpp


def _call(name: str, like: Any, *args: Any) -> Any:
    size, dtype = current_result()
    output = new_buffer(like, size, dtype=dtype, channels_last=True)
    call_cpp(f"{name}.h", name, *args, Out(output))
    return output


def int8_convolution(input: Any, weight: Any, scale: Any, shift: Any, residual: Any, *rest: Any) -> Any:
    residual = None if residual is None else dense(residual, channels_last=True)
    tensors = dense(input, channels_last=True), dense(weight), dense(scale), dense(shift), residual
    residual_scale, *geometry, low, high, dtype = rest
    return _call("int8_convolution", input, *tensors, float(residual_scale), *geometry, float(low), float(high), dtype)


def int8_roi_align(features: list[Any], rois: Any, levels: Any, scales: list[float], *rest: Any) -> Any:
    *options, factors, zero_points, zero_point = rest
    placed = [dense(tensor, channels_last=True) for tensor in features], rois, levels, list(map(float, scales))
    return _call("int8_roi_align", rois, *placed, *options, list(map(float, factors)), zero_points, zero_point)
