"""The two ops of ``ops.py`` on our C++ kernels."""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._compat.inductor import V, boxed, current_result, ir, lowering
from .._compat.shapes import FloorDiv
from ..lowerings.buffers import dense, is_fixed, new_buffer
from ..lowerings.cpp_call import Out, call_cpp
from .ops import MOST_PARTS, Layer

_KERNELS = Path(__file__).with_name("kernels")
HEADER = _KERNELS / "convolution.h"
_COLOURS = 3  # A picture keeps its planes. The kernel interleaves them faster than Inductor's code does.
_empties: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def fused_convolution(*args: Any) -> Any:
    layer = Layer(*args)
    first, is_spent = layer.parts[0], _residual_is_spent()
    size, _ = current_result()
    output = layer.residual if is_spent else new_buffer(first, size, dtype=layer.dtype, channels_last=True)
    layer.parts = [part if part.get_size()[1] == _COLOURS else _by_pixel(part) for part in layer.parts]
    if layer.spread == [1, 1]:
        _convolve(layer, output)
    else:
        _spread(layer, output)
    return output


def _spread(layer: Layer, output: Any) -> None:
    """Places side by side are one wide pixel of the output. So each call fills some rows, and nothing is copied."""
    (down, across), (images, filters, height, width) = layer.spread, output.get_size()
    image_stride, _, row_stride, _ = output.get_stride()
    wide = across * filters
    size = [images, wide, FloorDiv(height, down), FloorDiv(width, across)]
    layer.by_filter = [None if term is None else dense(lowering.repeat(term, [across])) for term in layer.by_filter]
    weight = boxed(dense(layer.weight))
    for row in range(down):
        layer.weight = lowering.slice_(weight, 0, row * wide, (row + 1) * wide)
        _convolve(
            layer, lowering.as_strided(output, size, [image_stride, 1, down * row_stride, wide], row * row_stride)
        )


def _convolve(layer: Layer, output: Any) -> None:
    first, unused = layer.parts[0], MOST_PARTS - len(layer.parts)
    call_cpp(
        HEADER,
        "convolution",
        layer.precision,
        layer.parts + [_empty(first, 4, first.get_dtype())] * unused,
        [*layer.zooms, *[0] * unused],
        lowering.permute(layer.weight, [1, 0, 2, 3]) if layer.transpose else layer.weight,
        layer.transpose,
        layer.stride,
        layer.padding[:2],
        layer.dilation,
        [_empty(first, 1, torch.float32) if term is None else dense(term) for term in layer.by_filter],
        layer.epsilon,
        layer.activation,
        layer.parameters,
        _empty(first, 4, layer.dtype) if layer.residual is None else _by_pixel(layer.residual),
        layer.residual_zoom,
        layer.adds_late,
        Out(output),
    )


def _empty(like: Any, rank: int, dtype: torch.dtype) -> Any:
    """What is left out goes as an empty tensor, not as None, so that all layers share one build of the kernel."""
    made = _empties.setdefault(V.graph, {})
    if (rank, dtype) not in made:
        made[rank, dtype] = new_buffer(like, [0] * rank, dtype=dtype)
    return made[rank, dtype]


def _by_pixel(tensor: Any) -> Any:
    """The tensor with each pixel's channels side by side, as a slice of a channels-last one has them."""
    tensor = ir.ExternKernel.realize_input(tensor)
    return tensor if is_fixed(tensor) and tensor.get_stride()[1] == 1 else dense(tensor, channels_last=True)


def _residual_is_spent() -> bool:
    """Whether the result can take its place, as in a chain of residual blocks. That spares a trip through memory."""
    node = V.graph.current_node
    layer = Layer(*node.args)  # type: ignore[arg-type]
    residual = layer.residual
    if residual is None or residual.target is not node.target or layer.residual_zoom:
        return False
    others = residual.users.keys() - {node}
    return (
        residual.meta["val"].dtype == layer.dtype
        and residual not in (*layer.parts, layer.weight)
        and all(user.target is node.target and user < node for user in others)
    )


def weight_gradient(grad: Any, input: Any, _: list[int], stride: list[int], padding: list[int]) -> Any:
    output = new_buffer(grad, current_result()[0])
    grad, input = dense(grad, channels_last=True), dense(input, channels_last=True)
    call_cpp(_KERNELS / "weight_gradient.h", "weight_gradient", grad, input, stride, padding, Out(output))
    return output
