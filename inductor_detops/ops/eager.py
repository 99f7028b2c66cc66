"""An op on real tensors outside a compiled graph: torchvision's kernel wherever that gives the right answer."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatcher import bind_arguments, find_op, has_kernel
from .._compat.pytree import tree_leaves, tree_map_only
from ..decompositions import DECOMPOSITIONS
from ..precision import POLICIES, compute_dtype
from .definition import OpDefinition

log = logging.getLogger(__name__)

# Beyond this, torchvision's CPU kernels overflow an int or ask for a table of terabytes.
_FARTHEST_CORNER = 2.0**24


def why_not_torchvision(definition: OpDefinition, device: torch.device) -> str | None:
    """Why the decomposition runs on this device whatever the input, or None if torchvision's kernel does."""
    if not has_kernel(definition.built_on or definition.name, device):
        return f"torchvision has no kernel for it on {device.type}"
    if definition.stock_kernel_is_wrong:
        return "torchvision's kernel is not the derivative of its forward"
    if POLICIES[definition.name].backward and device.type != "cpu" and torch.are_deterministic_algorithms_enabled():
        return f"torchvision's kernel is not deterministic on {device.type}"
    return None


def _unsafe_rois(given: dict[str, Any]) -> str | None:
    """torchvision's kernels trust the RoIs. On a GPU so must we: looking at them would make the host wait."""
    rois = given.get("rois")
    if rois is None or not rois.is_cpu:
        return None
    images = given["batch_size"] if "batch_size" in given else tree_leaves(next(iter(given.values())))[0].shape[0]
    index, corners = rois[:, 0].float(), rois[:, 1:].float()
    safe = (index >= 0) & (index < (images or -1)) & (corners.abs() < _FARTHEST_CORNER).all(1)
    if given.get("aligned") and given["sampling_ratio"] <= 0:
        # Such a RoI takes a negative number of samples, which torchvision tries to allocate.
        safe &= (corners[:, 2] < corners[:, 0]) == (corners[:, 3] < corners[:, 1])
    return None if safe.all() else "a RoI is not finite, is huge, is inverted or names no image"


def _under_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _stock_kernel_takes(definition: OpDefinition, dtypes: set[torch.dtype], device: torch.device) -> bool:
    """Whether this call works without the package, and so must give what it gives there."""
    if dtypes != {torch.float16}:
        return len(dtypes) == 1 and torch.bfloat16 not in dtypes
    cpu_nms = definition.name == "torchvision::nms" and device.type == "cpu"
    return not (definition.schema or cpu_nms or _under_autocast(device))


@functools.cache
def _say_once(name: str, reason: str) -> None:
    log.info("%s runs as its decomposition in eager: %s.", name, reason)


def run(definition: OpDefinition, kernel: Callable[..., Any] | None, *args: Any) -> Any:
    """Checks the arguments, and calls ``kernel`` on them in dtypes that it takes, or else the decomposition."""
    definition.check(*args)
    policy = POLICIES[definition.name]
    given = bind_arguments(find_op(definition.name), args, {})
    floating = tree_leaves([given[name] for name in policy.floating])
    device, dtypes = floating[0].device, {tensor.dtype for tensor in floating}

    reason = None if device.type == "meta" else why_not_torchvision(definition, device) or _unsafe_rois(given)
    if reason or kernel is None:
        _say_once(definition.name, reason or "it has no other kernel")
        return DECOMPOSITIONS[definition.name](*args)
    if policy.backward:
        # torchvision's kernels read an argmax or a channel mapping as if it were contiguous.
        given.update({name: given[name].contiguous() for name in policy.indices})
        args = tuple(given.values())
    takes_them = _stock_kernel_takes(definition, dtypes, device)
    if _under_autocast(device):
        # Autocast would reach the matrix products inside torchvision's kernels.
        kernel = torch.autocast(device.type, enabled=False)(kernel)
    if takes_them:
        return kernel(*args)

    def cast(value: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(dtype), value)

    wide = compute_dtype(dtypes)
    result = kernel(*(cast(value, wide) if name in policy.floating else value for name, value in given.items()))
    narrowed = tuple(
        cast(value, tree_leaves(given[source])[0].dtype) if source else value
        for value, source in zip(result if len(policy.results) > 1 else [result], policy.results, strict=True)
    )
    return narrowed if len(narrowed) > 1 else narrowed[0]
