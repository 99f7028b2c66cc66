"""The ways to call an op: our kernel, the reference on the CPU, its rival and its fallback."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inductor_detops import Settings
from inductor_detops._compat.dispatcher import find_op
from inductor_detops.gpu.records import DETERMINISTIC
from inductor_detops.ops.definition import DEFINITIONS, OpDefinition
from inductor_detops.ops.selection import select
from tests.gpu_kernels.inputs import deterministic

from .machine import HAS_TORCHVISION
from .names import DECOMPOSITION, TORCHVISION

if HAS_TORCHVISION:
    import torchvision
    from torchvision.models.detection.roi_heads import paste_masks_in_image

Function = Callable[..., Any]


def definition_of(kernel: str) -> OpDefinition:
    return DEFINITIONS[kernel.removesuffix(DETERMINISTIC)]


def ours(kernel: str, host: Any) -> Function:
    function = functools.partial(definition_of(kernel).load("triton"), host)
    return deterministic()(function) if kernel.endswith(DETERMINISTIC) else function


def reference(op: OpDefinition) -> Function:
    """For CPU tensors. No GPU's kernel is a reference: torchvision's ``nms`` there decides some ties otherwise."""
    return find_op(op.name) if HAS_TORCHVISION and not op.stock_kernel_is_wrong else op.load("decomposition")


def _batched(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float) -> Tensor:
    return torchvision.ops.batched_nms(boxes, scores, classes, iou)


def _masked(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float, candidates: Tensor, size: int) -> Tensor:
    (rows,) = torch.where(candidates)
    return rows[_batched(boxes[rows], scores[rows], classes[rows], iou)[:size]]


def _padded(boxes: Tensor, scores: Tensor, iou: float, size: int, floor: float, classes: Tensor) -> Tensor:
    return _masked(boxes, scores, classes, iou, scores > floor, size)


def _paste(masks: Tensor, boxes: Tensor, height: int, width: int, padding: int) -> Tensor:
    return paste_masks_in_image(masks, boxes, (height, width), padding)


_WRITTEN_IN_PYTHON = {
    "batched_nms": _batched,
    "tunable_nms": _batched,
    "masked_nms": _masked,
    "nms_padded": _padded,
    "paste_masks": _paste,
}


def rival(op: OpDefinition) -> tuple[str, Function]:
    """What torchvision's models run for this op. An op that torchvision lacks has its decomposition."""
    # A pyramid's `eager` is one search and one call of torchvision's kernel a level, as in MultiScaleRoIAlign.
    if HAS_TORCHVISION and (
        found := _WRITTEN_IN_PYTHON.get(op.short_name, op.eager) if op.schema else find_op(op.name)
    ):
        return TORCHVISION, found
    return DECOMPOSITION, op.load("decomposition")


def fallback(op: OpDefinition, kind: str) -> Function:
    """What a graph on this type of GPU runs in place of the kernel."""
    if not HAS_TORCHVISION or select(op, torch.device(kind), Settings(gpu_kernels="torchvision")).path == DECOMPOSITION:
        return op.load("decomposition")
    return op.on_gpu or find_op(op.name)
