"""A dense convolution with its epilogue, and the gradient of its weight, on our C++ kernels."""

from pathlib import Path
from typing import Any

import torch

from .._compat.inductor import V, current_result, lowering
from ..lowerings.buffers import dense, new_buffer
from ..lowerings.cpp_call import Out, call_cpp

_KERNELS = Path(__file__).with_name("kernels")


def fused_convolution(
    input: Any, weight: Any, transpose: bool, stride: list[int], padding: list[int], dtype: torch.dtype, *rest: Any
) -> Any:
    precision, scale, shift, residual, relu = rest
    size, _ = current_result()
    output = residual if _residual_is_spent(dtype) else new_buffer(input, size, dtype=dtype, channels_last=True)
    if transpose:
        weight = lowering.permute(weight, [1, 0, 2, 3])
    # What is left out goes as an empty tensor, not as None, so that all layers share one build of the kernel.
    factors = [new_buffer(input, [0], dtype=torch.float32) if t is None else dense(t) for t in (scale, shift)]
    residual = new_buffer(output, [0] * 4) if residual is None else dense(residual, channels_last=True)
    input = dense(input, channels_last=True)
    layer = input, weight, transpose, stride, padding
    call_cpp(_KERNELS / "convolution.h", "convolution", precision, *layer, *factors, residual, relu, Out(output))
    return output


def _residual_is_spent(dtype: torch.dtype) -> bool:
    """Whether the result can take its place, as in a chain of residual blocks. That spares a trip through memory."""
    node = V.graph.current_node
    residual: Any = node.args[-2]
    if residual is None or residual.target is not node.target or residual.meta["val"].dtype != dtype:
        return False
    others = residual.users.keys() - {node}
    return residual not in node.args[:2] and all(user.target is node.target and user in V.graph.env for user in others)


def weight_gradient(grad: Any, input: Any, _: list[int], stride: list[int], padding: list[int]) -> Any:
    output = new_buffer(grad, current_result()[0])
    grad, input = dense(grad, channels_last=True), dense(input, channels_last=True)
    call_cpp(_KERNELS / "weight_gradient.h", "weight_gradient", grad, input, stride, padding, Out(output))
    return output
