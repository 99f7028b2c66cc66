"""What an op needs from whoever runs it: buffers, launches and a few ATen calls.

Each op is described once, as a function of a :class:`Host` and the arguments of its schema. :class:`EagerHost` carries
it out on real tensors, and the lowerings have a host that turns it into Inductor's IR. So a size may be symbolic, and a
description neither branches on one nor divides one without the host.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .variadic import spread, with_plain_parameters

_STRIDE = re.compile(r"(\w+)_s(\d)")


def compile_options(backend: str) -> dict[str, Any]:
    """For one of Triton's back ends: "cuda", "hip" or "xpu"."""
    # A fused multiply-add rounds once where the reference rounds twice, which moves IoUs and sample positions across
    # their thresholds. Sums that gain from one ask for it with `tl.fma`.
    options: dict[str, Any] = {"enable_fp_fusion": False}
    if backend == "cuda":
        options["maxnreg"] = 255  # Left to itself, ptxas spills a few registers to fit one more block on an SM.
    return options


def backend_of(device: torch.device) -> str:
    return "hip" if device.type == "cuda" and torch.version.hip else device.type


@dataclass(frozen=True)
class Tunable:
    """A parameter of a kernel that changes its speed and not its result. The first value is the one in use."""

    name: str
    values: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. The grid has one axis, since the other two end at 65,535."""

    kernel: Any
    programs: Any
    arguments: dict[str, Any]
    writes: tuple[str, ...]
    warps: int = 4

    def options(self, backend: str) -> dict[str, Any]:
        return {**compile_options(backend), "num_warps": self.warps}


class Host(ABC):
    device: torch.device

    def launch(self, kernel: Any, programs: Any, *, writes: Sequence[str], warps: int = 4, **given: Any) -> None:
        """Runs ``kernel``, which changes only the tensors named in ``writes``.

        A parameter ``x_s2`` receives stride 2 of the tensor ``x``. A float arrives as a constant string, for
        ``common.real``: Triton would round a number to fp32, and Inductor cannot spell an infinite one. A list arrives
        as a tuple, and so do the strides of a list of tensors.
        """
        if isinstance(programs, int) and programs == 0:
            return

        def argument(value: Any, axis: int | None) -> Any:
            if isinstance(value, list):
                return [argument(item, axis) for item in value]
            if axis is not None:
                return 0 if value is None else self.strides(value)[axis]
            return repr(value) if isinstance(value, float) else value

        arguments = {}
        for name in kernel.arg_names:
            stride = _STRIDE.fullmatch(name)
            arguments[name] = argument(given[stride[1]], int(stride[2])) if stride else argument(given[name], None)
        if any(isinstance(value, list) for value in arguments.values()):
            kernel = with_plain_parameters(kernel, arguments)
        plain = {key: item for name, value in arguments.items() for key, item in spread(name, value).items()}
        written = tuple(key for name in writes if given[name] is not None for key in spread(name, given[name]))
        self.run(Launch(kernel, programs, plain, written, warps))

    def tuned(self, parameter: Tunable) -> int:
        """A host that measures overrides this, and so learns which parameters an op has."""
        return parameter.values[0]

    def ceil_div(self, size: Any, divisor: Any) -> Any:
        return self.floor_div(size + divisor - 1, divisor)

    def minimum(self, size: Any, other: Any) -> Any:
        return min(size, other)

    def channels_last_if_free(self, tensor: Any) -> Any:
        """The tensor, channels-last if its layout is still open."""
        return tensor

    def wants_channels_last(self) -> bool:
        """Whether the user of this op's result would rather have it channels-last."""
        return False

    def rows_read(self, rows: Any) -> Any:
        """Of a result of up to ``rows`` rows, how many leading ones the user of this op can read."""
        return rows

    @abstractmethod
    def run(self, launch: Launch) -> None: ...

    @abstractmethod
    def shape(self, tensor: Any) -> Sequence[Any]:
        """A size that is known is an ``int``."""

    @abstractmethod
    def strides(self, tensor: Any) -> Sequence[Any]: ...

    @abstractmethod
    def floor_div(self, size: Any, divisor: Any) -> Any: ...

    @abstractmethod
    def empty(self, size: Sequence[Any], dtype: torch.dtype, channels_last: bool = False) -> Any: ...

    @abstractmethod
    def zeros(self, size: Sequence[Any], dtype: torch.dtype, channels_last: bool = False) -> Any: ...

    @abstractmethod
    def cast(self, tensor: Any, dtype: torch.dtype) -> Any:
        """The same values in ``dtype``, in a layout of the host's choice."""

    @abstractmethod
    def contiguous(self, tensor: Any) -> Any: ...

    @abstractmethod
    def channels_last(self, tensor: Any, dtype: torch.dtype) -> Any:
        """The same values in ``dtype``, dense and channels-last."""

    @abstractmethod
    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of an ATen overload."""

    @abstractmethod
    def first_rows(self, rows: Any, count: Any) -> Any:
        """As many rows as the one element of ``count`` says. This alone makes the host wait for the device."""


class EagerHost(Host):
    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)

    def run(self, launch: Launch) -> None:
        # Triton launches on the current device, wherever the tensors are.
        with torch.get_device_module(self.device).device(self.device):
            launch.kernel[(launch.programs,)](**launch.arguments, **launch.options(backend_of(self.device)))

    def shape(self, tensor: Any) -> Sequence[int]:
        return tensor.shape

    def strides(self, tensor: Any) -> Sequence[int]:
        return tensor.stride()

    def floor_div(self, size: int, divisor: int) -> int:
        return size // divisor

    def empty(self, size: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> torch.Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return torch.empty(size, dtype=dtype, device=self.device, memory_format=layout)

    def zeros(self, size: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> torch.Tensor:
        return self.empty(size, dtype, channels_last).zero_()

    def cast(self, tensor: Any, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(dtype).contiguous()

    def contiguous(self, tensor: Any) -> torch.Tensor:
        return tensor.contiguous()

    def channels_last(self, tensor: Any, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(dtype).contiguous(memory_format=torch.channels_last)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def first_rows(self, rows: Any, count: Any) -> torch.Tensor:
        return rows[: int(count)]
