"""Allocating a kernel's outputs and settling the layout of its inputs."""

from collections.abc import Sequence
from typing import Any

import torch

from .._compat.inductor import V, ir, lowering
from .._compat.shapes import without_max_one


def _strides(size: Sequence[Any], channels_last: bool) -> Sequence[Any]:
    if channels_last:
        return [size[1] * size[2] * size[3], 1, size[1] * size[3], size[1]]
    return ir.FlexibleLayout.contiguous_strides(size)


def new_buffer(like: Any, size: Sequence[Any], *, dtype: torch.dtype | None = None, channels_last: bool = False) -> Any:
    """An uninitialised dense buffer, on the device of ``like`` and by default of its dtype."""
    strides = list(_strides(size, channels_last))
    return lowering.empty_strided(list(size), strides, dtype=dtype or like.get_dtype(), device=like.get_device())


def realized(tensor: Any) -> Any:
    """The tensor in memory, with whatever strides it has there fixed."""
    tensor = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(tensor, freeze=True)
    return tensor


def _has_strides(tensor: Any, strides: Sequence[Any]) -> bool:
    # Fake kernels write Max(1, size) into strides, which matters only to a tensor with no elements.
    return all(
        size == 1 or V.graph.sizevars.statically_known_equals(without_max_one(have), without_max_one(want))
        for size, have, want in zip(tensor.get_size(), tensor.get_stride(), strides, strict=True)
    )


def dense(tensor: Any, *, channels_last: bool = False) -> Any:
    """The tensor in that memory format, copied only if it is already fixed in another."""
    strides = _strides(tensor.get_size(), channels_last)
    tensor = ir.ExternKernel.realize_input(tensor)
    if is_fixed(tensor) and _has_strides(tensor, strides):
        return tensor
    return ir.ExternKernel.require_exact_strides(tensor, strides)


def is_fixed(tensor: Any) -> bool:
    return not isinstance(tensor.get_layout(), ir.FlexibleLayout)


def is_channels_last(tensor: Any) -> bool:
    return _has_strides(tensor, _strides(tensor.get_size(), True))


def channels_last_if_free(tensor: Any) -> Any:
    """The tensor as it is if its layout is fixed, and channels-last if that is still open."""
    tensor = ir.ExternKernel.realize_input(tensor)
    return tensor if is_fixed(tensor) else dense(tensor, channels_last=True)


def either_dense(tensor: Any) -> Any:
    """The tensor contiguous or channels-last, whichever needs no copy."""
    tensor = ir.ExternKernel.realize_input(tensor)
    return dense(tensor, channels_last=is_fixed(tensor) and is_channels_last(tensor))


def feeds_convolution() -> bool:
    """Whether the node being lowered goes straight into a convolution, which is fastest channels-last."""
    return any("convolution" in str(user.target) for user in V.graph.current_node.users)


def pooled_with_index(input: Any, rois: Any, channels: Any, height: Any, width: Any) -> tuple[Any, Any]:
    """The two contiguous results of ``roi_pool`` and of the position-sensitive ops."""
    size = [rois.get_size()[0], channels, height, width]
    return new_buffer(input, size), new_buffer(input, size, dtype=torch.int32)
