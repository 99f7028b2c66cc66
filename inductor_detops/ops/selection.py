"""The one function that decides which implementation of an op runs, and says why."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._compat.dispatcher import has_kernel
from .._core.settings import Settings
from . import stock_limits
from .definition import OpDefinition

GPU_TYPES = ("cuda", "xpu")  # To torch, a ROCm device is "cuda".
NO_COMPILER = "no C++ compiler was found, or no Python.h (apt install g++ python3-dev, or set CXX)"


class Choice(NamedTuple):
    path: str  # C++, Triton, torchvision or decomposition
    reason: str = ""  # Why nothing earlier in that list runs.

    @property
    def is_ours(self) -> bool:
        return self.path in ("C++", "Triton")


def select(
    op: OpDefinition,
    device: torch.device,
    settings: Settings | None = None,
    trial: Callable[[OpDefinition, torch.device], str | None] = lambda op, device: None,
    arguments: dict[str, Any] | None = None,
) -> Choice:
    """For a graph that is compiled with ``settings``, or else for an eager call on ``arguments``.

    ``trial`` says what speaks against the op's Triton kernel on this GPU, if anything does.
    """
    deterministic = torch.are_deterministic_algorithms_enabled()
    if settings is None and device.type == "cpu" and op.header:
        from .native import can_build  # It imports Inductor.

        return Choice("C++") if can_build() else Choice("decomposition", NO_COMPILER)
    if settings is None:
        reason = "the call is outside a compiled graph"
    elif device.type == "cpu" and (op.cpp or op.header):
        return Choice("C++")
    elif device.type not in GPU_TYPES or not op.triton:
        reason = f"inductor_detops has no kernel for it on {device.type}"
    elif settings.gpu_kernels == "torchvision":
        reason = "gpu_kernels is 'torchvision'"
    elif importlib.util.find_spec("triton") is None:
        reason = "Triton is not installed"
    elif deterministic and not op.triton_is_deterministic:
        reason = "its Triton kernel is not deterministic"
    elif settings.gpu_kernels == "auto" and (objection := trial(op, device)):
        reason = objection
    else:
        return Choice("Triton")

    if not op.decomposition or (device.type == "meta" and (op.eager or not op.schema)):
        return Choice("torchvision", reason)
    if not has_kernel(op.built_on or op.name, device):
        second = f"torchvision has no kernel for it on {device.type}"
    elif op.stock_kernel_is_wrong:
        second = "torchvision's kernel is not the derivative of its forward"
    elif deterministic and op.is_backward and device.type != "cpu":
        second = f"torchvision's kernel is not deterministic on {device.type}"
    elif arguments and (objection := stock_limits.objection(arguments)):
        second = objection
    else:
        return Choice("torchvision", reason)
    return Choice("decomposition", f"{reason}, and {second}")
