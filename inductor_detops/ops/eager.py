"""An op on real tensors outside a compiled graph: torchvision's kernel wherever it has one that is right."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatcher import bind_arguments, find_op
from .._compat.pytree import tree_leaves, tree_map_only
from .._core.precision import compute_dtype
from .definition import OpDefinition
from .selection import NO_COMPILER, select

log = logging.getLogger(__name__)


def _under_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _stock_kernel_supports(definition: OpDefinition, dtypes: set[torch.dtype], device: torch.device) -> bool:
    """Whether this call works without the package, and so must give what it gives there."""
    if dtypes != {torch.float16}:
        return len(dtypes) == 1 and torch.bfloat16 not in dtypes
    cpu_nms = definition.name == "torchvision::nms" and device.type == "cpu"
    return not (definition.schema or cpu_nms or _under_autocast(device))


@functools.cache
def _say_once(name: str, reason: str) -> None:
    log.log(
        logging.WARNING if reason == NO_COMPILER else logging.INFO, "%s runs as its decomposition: %s.", name, reason
    )


def run(definition: OpDefinition, kernel: Any, *args: Any) -> Any:
    """Checks the arguments, and calls ``kernel`` on them in dtypes that it supports, or else the decomposition."""
    try:
        definition.check(*args)
    except RuntimeError:
        if definition.stock_kernel_checks(*args):
            kernel(*args)  # Eager's own error is the one to raise. Ours shows above it.
        raise
    policy, given = definition.policy, bind_arguments(find_op(definition.name), args, {})
    device = next(leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)).device
    if (choice := select(definition, device, arguments=given)).path == "decomposition":
        _say_once(definition.name, choice.reason)
        return definition.load("decomposition")(*args)
    if choice.path == "C++":
        from . import native

        return native.run(definition, *args)
    floating = tree_leaves([given[name] for name in policy.floating])
    if definition.is_backward:
        # torchvision's kernels read an argmax or a channel mapping as if it were contiguous.
        given.update({name: given[name].contiguous() for name in policy.indices})
        args = tuple(given.values())
    supported = _stock_kernel_supports(definition, {tensor.dtype for tensor in floating}, device)
    if _under_autocast(device):
        # Autocast would reach the matrix products inside torchvision's kernels.
        kernel = torch.autocast(device.type, enabled=False)(kernel)
    if supported:
        return kernel(*args)

    def cast(value: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(dtype), value)

    wide = compute_dtype(*floating)
    result = kernel(*(cast(value, wide) if name in policy.floating else value for name, value in given.items()))
    narrowed = tuple(
        cast(value, tree_leaves(given[source])[0].dtype) if source else value
        for value, source in zip(result if len(policy.results) > 1 else [result], policy.results, strict=True)
    )
    return narrowed if len(narrowed) > 1 else narrowed[0]
