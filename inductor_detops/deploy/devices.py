"""The decompositions as the kernels of a device. This imports under the older torch that torch_xla needs."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from importlib import import_module
from typing import Any

import torch
import torchvision.ops.boxes
from torch import Tensor

from .._compat import xla
from .._compat.dispatcher import dispatch_key, overriding_kernels
from .._core.registry import Registry
from ..decompositions import nms_fixed_steps
from ..ops.definition import DEFINITIONS, OpDefinition
from ..ops.nms import ON_XLA

_lock = threading.RLock()
_registered: dict[str, Registry] = {}
_rerouting = Registry()


def register_decompositions(device: str | torch.device) -> AbstractContextManager[object]:
    """Makes torchvision's ops and ours run as plain PyTorch ops on every device of this type, in every thread.

    It takes effect at once, and does not need ``enable()``. Used in a ``with`` statement, it puts the earlier state
    back at the end. A call for a type that is already registered changes nothing.

    Args:
        device: A device or its type, such as ``"xla"``.
    """
    kind = torch.device(device).type
    if kind == "meta":
        raise ValueError("register_decompositions needs a device that holds values, such as 'xla', but got 'meta'.")
    if kind == "xla":
        import_module("torch_xla")  # It registers an nms when it is loaded, and the last one registered wins.
    restore = ExitStack()
    with _lock:
        if kind not in _registered:
            _register(kind)
            restore.callback(_unregister, kind)
    return restore


def _register(kind: str) -> None:
    if not _registered:
        for name in ("_batched_nms_coordinate_trick", "_batched_nms_vanilla"):
            _rerouting.set(torchvision.ops.boxes, name, _rerouted(getattr(torchvision.ops.boxes, name)))
    registry = _registered[kind] = Registry()
    try:
        with overriding_kernels():
            for op in DEFINITIONS.values():
                if op.decomposition:
                    registry.library(op.name.partition("::")[0]).impl(op.name, _kernel(kind, op), dispatch_key(kind))
    except BaseException:
        _unregister(kind)
        raise


def _unregister(kind: str) -> None:
    with _lock:
        _registered.pop(kind).undo()
        if not _registered:
            _rerouting.undo()


def _kernel(kind: str, op: OpDefinition) -> Callable[..., Any]:
    runner = ON_XLA if kind == "xla" else nms_fixed_steps.EAGER
    function = functools.partial(op.fixed_steps, runner=runner) if op.fixed_steps else op.load("decomposition")

    @torch.compiler.disable
    def kernel(*args: Any) -> Any:
        op.check(*args)
        return xla.call_with_views(function, *args) if kind == "xla" else function(*args)

    return kernel


def _rerouted(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torchvision's ``batched_nms`` is Python, which shifts each class by an offset or loops over the classes."""

    @functools.wraps(original)
    def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        function = torch.ops.detops.batched_nms if boxes.device.type in _registered else original
        return function(boxes, scores, idxs, iou_threshold)

    return batched_nms
