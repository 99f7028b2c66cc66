"""Every op's Triton kernels as a lowering. Triton is imported only once a GPU's tensors come by."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._compat.pytree import tree_leaves
from ..._compat.triton import is_triton_installed
from ...gpu import GPU_TYPES, verdicts
from ...settings import Settings


def triton_lowering(name: str, device: torch.device, settings: Settings) -> Callable[..., Any] | None:
    if device.type not in GPU_TYPES or settings.gpu_kernels == "torchvision" or not is_triton_installed():
        return None
    from ...kernels.triton import KERNELS, UNORDERED

    if name not in KERNELS or (name in UNORDERED and torch.are_deterministic_algorithms_enabled()):
        return None
    if settings.gpu_kernels == "auto" and not verdicts.accepts(name, device):
        return None
    return functools.partial(_lower, KERNELS[name])


def _lower(describe: Callable[..., Any], *args: Any) -> Any:
    from .host import InductorHost

    return describe(InductorHost(tree_leaves(args)[0]), *args)
