"""The IoU of rotated boxes."""

from typing import Any

import torch
from torch import Tensor

from ..decompositions.rotated_iou import rotated_iou_backward
from .angles import in_degrees
from .checks import check_floating, check_same_device, check_shape
from .definition import OpDefinition, Policy

_OP, _FILE = "box_iou_rotated", "rotated_iou"


def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, aligned: bool = False, *, radians: bool = False, clockwise: bool = False
) -> Tensor:
    """The IoU of rotated boxes, with a gradient for both. It is NaN for a box that is not finite.

    Args:
        boxes1: [N,5], as centre x, centre y, width, height and degrees anticlockwise.
        boxes2: [M,5].
        aligned: Each box meets only the one in its own row, and the result is [N] instead of [N,M].
        radians: The angles are in radians, as mmcv's are.
        clockwise: The angles are clockwise, as mmcv's are.
    """
    _check(boxes1, boxes2, aligned)
    first, second = in_degrees(boxes1, radians, clockwise), in_degrees(boxes2, radians, clockwise)
    return torch.ops.detops.rotated_iou(first, second, aligned).to(boxes1.dtype)


def _check(boxes1: Tensor, boxes2: Tensor, aligned: bool) -> None:
    check_shape(_OP, "boxes1", boxes1, ("N", 5))
    check_shape(_OP, "boxes2", boxes2, (boxes1.shape[0] if aligned else "M", 5))
    check_floating(_OP, boxes1=boxes1, boxes2=boxes2)
    check_same_device(_OP, boxes1=boxes1, boxes2=boxes2)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.aligned = inputs[2]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    boxes1, boxes2 = ctx.saved_tensors
    return *rotated_iou_backward(grad, boxes1, boxes2, ctx.aligned), None


OPS = (
    OpDefinition(
        name="detops::rotated_iou",
        schema="(Tensor boxes1, Tensor boxes2, bool aligned) -> Tensor",
        check=_check,
        fake=lambda first, second, aligned: first.new_empty((first.shape[0], second.shape[0])[: 2 - aligned]),
        policy=Policy(geometry=("boxes1", "boxes2"), results=("boxes1",)),
        boxes=("boxes1", "boxes2"),
        sample=lambda scene: (*(scene.turned(scene.scattered_boxes(scene.size.rois)) for _ in range(2)), False),
        setup_context=_setup,
        backward=_differentiate,
        decomposition=_FILE,
        header=f"{_FILE}.h",
        triton=_FILE,
        onnx_decomposes=True,
    ),
)
