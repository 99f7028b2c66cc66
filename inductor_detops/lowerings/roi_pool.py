"""Max pooling of RoIs on its C++ kernels."""

from typing import Any

from .buffers import dense, new_buffer, pooled_with_index
from .cpp_call import Out, call_cpp


def roi_pool(input: Any, rois: Any, scale: float, height: Any, width: Any) -> tuple[Any, Any]:
    output, argmax = pooled_with_index(input, rois, input.get_size()[1], height, width)
    call_cpp("roi_pool.h", "roi_pool", input, rois, float(scale), Out(output), Out(argmax))
    return output, argmax


def roi_pool_backward(grad: Any, rois: Any, argmax: Any, *rest: Any) -> Any:
    output = new_buffer(grad, rest[-4:])
    call_cpp("roi_pool.h", "roi_pool_backward", dense(grad), rois, dense(argmax), Out(output))
    return output
