"""From op to Inductor IR: picks the kernel for the device, and says which it picked."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from .._compat.dispatcher import bind_arguments, find_op
from .._compat.inductor import lowering, set_lowering
from .._compat.pytree import tree_leaves
from ..ops.convolution import fused_convolution, weight_gradient
from ..ops.eager import why_not_torchvision
from ..ops.registration import DEFINITIONS
from ..precision import POLICIES
from ..registry import Registry
from ..settings import Settings
from . import convolution, deform_conv2d, heatmap_peaks, nms, paste_masks, position_sensitive, roi_align, roi_pool
from .triton import triton_lowering

log = logging.getLogger(__name__)

Lowering = Callable[..., Any]

_CPP: dict[str, Lowering] = {
    name: function
    for module in (nms, roi_align, roi_pool, position_sensitive, deform_conv2d, paste_masks, heatmap_peaks)
    for name, function in module.LOWERINGS.items()
}


def install(registry: Registry, settings: Settings) -> None:
    for name in DEFINITIONS:
        set_lowering(registry, find_op(name), functools.partial(_lower, name, settings))
    set_lowering(registry, fused_convolution, convolution.fused_convolution)
    set_lowering(registry, weight_gradient, convolution.weight_gradient)


def own_kernel(name: str, device: torch.device, settings: Settings) -> tuple[str, Lowering] | None:
    """The language and the lowering of our kernel for this op, if the device has one."""
    if device.type == "cpu" and name in _CPP:
        return "C++", _CPP[name]
    on_gpu = triton_lowering(name, device, settings)
    return ("Triton", on_gpu) if on_gpu else None


def _fallback(name: str, device: torch.device) -> tuple[str, Lowering]:
    """The graph calls the op as eager would."""
    decomposed = name in POLICIES and why_not_torchvision(DEFINITIONS[name], device)
    handler = lowering.fallback_handler(find_op(name), add_to_fallback_set=False)
    return "decomposition" if decomposed else "torchvision", handler


def _lower(name: str, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    args = tuple(bind_arguments(find_op(name), args, kwargs).values())
    device = tree_leaves(args)[0].get_device()
    own = own_kernel(name, device, settings)
    path, function = own or _fallback(name, device)
    log.log(
        logging.INFO if own else logging.WARNING,
        "%s on %s runs its %s kernel." if own else "%s on %s has no kernel of inductor_detops, and falls back to: %s.",
        *(name, device.type, path),
        extra={"detops_op": name, "detops_device": device.type, "detops_path": path},
    )
    return function(*args)
