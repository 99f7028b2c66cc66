"""RoIAlign, on one feature map or a pyramid, on one C++ kernel each way."""

from typing import Any

from .._compat.inductor import V
from .buffers import channels_last_if_free, either_dense, feeds_convolution, new_buffer
from .cpp_call import Out, call_cpp


def multiscale_roi_align(maps: list[Any], rois: Any, levels: Any, scales: list[float], *rest: Any) -> Any:
    size, options = [rois.get_size()[0], maps[0].get_size()[1], *rest[:2]], rest[2:]
    output = new_buffer(maps[0], size, channels_last=feeds_convolution())
    maps = [channels_last_if_free(tensor) for tensor in maps]
    call_cpp("roi_align.h", "roi_align", maps, rois, levels, list(map(float, scales)), *options, Out(output))
    return output


def multiscale_roi_align_backward(grad: Any, rois: Any, levels: Any, scales: list[float], *rest: Any) -> list[Any]:
    images, heights, widths, *options = rest
    outputs = [
        new_buffer(grad, [images, grad.get_size()[1], *size], channels_last=V.graph.layout_opt)
        for size in zip(heights, widths, strict=True)
    ]
    inputs = either_dense(grad), rois, levels, list(map(float, scales)), *options
    call_cpp("roi_align.h", "roi_align_backward", *inputs, list(map(Out, outputs)))
    return outputs


def roi_align(input: Any, rois: Any, scale: float, *rest: Any) -> Any:
    return multiscale_roi_align([input], rois, None, [scale], *rest)


def roi_align_backward(grad: Any, rois: Any, scale: float, *rest: Any) -> Any:
    _, _, images, _, height, width, *options = rest
    return multiscale_roi_align_backward(grad, rois, None, [scale], images, [height], [width], *options)[0]
