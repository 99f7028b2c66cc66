"""``ps_roi_align`` and ``ps_roi_pool`` on their C++ kernels. They differ only in the former's ``sampling_ratio``."""

from functools import partial
from typing import Any

from .._compat.inductor import ir
from .buffers import either_dense, new_buffer, pooled_with_index
from .cpp_call import Out, call_cpp


def _forward(op: str, input: Any, rois: Any, scale: float, height: Any, width: Any, *ratio: int) -> tuple[Any, Any]:
    output, mapping = pooled_with_index(input, rois, ir.FloorDiv(input.get_size()[1], height * width), height, width)
    call_cpp(f"{op}.h", op, input, rois, float(scale), *ratio, Out(output), Out(mapping))
    return output, mapping


def _backward(op: str, grad: Any, rois: Any, mapping: Any, scale: float, height: Any, width: Any, *rest: Any) -> Any:
    # The mapping is a function of the shapes alone, so the kernel has no need to read it.
    ratio, output = rest[:-4], new_buffer(grad, rest[-4:])
    call_cpp(f"{op}.h", f"{op}_backward", either_dense(grad), rois, float(scale), *ratio, Out(output))
    return output


ps_roi_align, ps_roi_align_backward = partial(_forward, "ps_roi_align"), partial(_backward, "ps_roi_align")
ps_roi_pool, ps_roi_pool_backward = partial(_forward, "ps_roi_pool"), partial(_backward, "ps_roi_pool")
