"""Turns the description of an op into Inductor's IR, so that Inductor allocates, orders and launches everything."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from .._compat.inductor import boxed, first_rows, ir, lower_step, lowering
from .._compat.triton import add_triton_call
from ..kernels.triton.host import Host, Launch, backend_of
from . import buffers
from .nms import rows_read


def _plain(size: Any) -> Any:
    return int(size) if isinstance(size, sympy.Integer) else size


def _in_memory(value: Any) -> Any:
    """Each tensor is put in memory once, so that the strides which the kernel gets are those of its pointer."""
    if isinstance(value, list):
        return [_in_memory(item) for item in value]
    return boxed(buffers.realized(value)) if isinstance(value, ir.IRNode) else _plain(value)


class InductorHost(Host):
    def __init__(self, like: Any) -> None:
        """``like`` is any tensor on the op's device."""
        self.like, self.device = like, like.get_device()

    def launch(self, kernel: Any, programs: Any, *, writes: Sequence[str], warps: int = 4, **given: Any) -> None:
        in_memory = {name: _in_memory(value) for name, value in given.items()}
        super().launch(kernel, _plain(programs), writes=writes, warps=warps, **in_memory)

    def run(self, launch: Launch) -> None:
        options = launch.options(backend_of(self.device))
        add_triton_call(launch.kernel, launch.programs, launch.arguments, launch.writes, options)

    def shape(self, tensor: Any) -> Sequence[Any]:
        return [_plain(size) for size in tensor.get_size()]

    def strides(self, tensor: Any) -> Sequence[Any]:
        return [_plain(stride) for stride in tensor.get_stride()]

    def floor_div(self, size: Any, divisor: Any) -> Any:
        return _plain(ir.FloorDiv(sympy.sympify(size), sympy.sympify(divisor)))

    def minimum(self, size: Any, other: Any) -> Any:
        return _plain(sympy.Min(size, other))

    def empty(self, size: Sequence[Any], dtype: torch.dtype, channels_last: bool = False) -> Any:
        return buffers.new_buffer(self.like, size, dtype=dtype, channels_last=channels_last)

    def zeros(self, size: Sequence[Any], dtype: torch.dtype, channels_last: bool = False) -> Any:
        zeros = lowering.full(list(size), 0, dtype=dtype, device=self.device)
        return boxed(buffers.dense(zeros, channels_last=channels_last))

    def cast(self, tensor: Any, dtype: torch.dtype) -> Any:
        return lowering.to_dtype(tensor, dtype)

    def contiguous(self, tensor: Any) -> Any:
        return boxed(buffers.dense(tensor))

    def channels_last(self, tensor: Any, dtype: torch.dtype) -> Any:
        return boxed(buffers.dense(self.cast(tensor, dtype), channels_last=True))

    def channels_last_if_free(self, tensor: Any) -> Any:
        return boxed(buffers.channels_last_if_free(tensor))

    def wants_channels_last(self) -> bool:
        return buffers.feeds_convolution()

    def rows_read(self, rows: Any) -> Any:
        return _plain(rows_read(rows))

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return lower_step(op, *args, **kwargs)

    def first_rows(self, rows: Any, count: Any) -> Any:
        return first_rows(rows, count)
