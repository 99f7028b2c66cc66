"""Pasting each detection's small mask into an image of its own, as one op."""

from typing import Any

from torch import Tensor

from ..decompositions.paste_masks import paste_masks_backward
from .checks import check_at_least, check_floating, check_same_device, check_shape
from .definition import OpDefinition, Policy
from .inputs import Scene

_OP = "paste_masks"


def _check(masks: Tensor, boxes: Tensor, height: int, width: int, padding: int) -> None:
    check_shape(_OP, "masks", masks, ("N", 1, "M", "M"))
    check_shape(_OP, "boxes", boxes, (masks.shape[0], 4), ", one for each mask")
    check_floating(_OP, masks=masks, boxes=boxes)
    check_same_device(_OP, masks=masks, boxes=boxes)
    check_at_least(_OP, 0, height=height, width=width, padding=padding)
    check_at_least(_OP, 1, **{"the height of masks": masks.shape[2], "the width of masks": masks.shape[3]})


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    masks, boxes, _, _, padding = inputs
    ctx.save_for_backward(boxes)
    ctx.rest = (*masks.shape[2:], padding)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return paste_masks_backward(grad, ctx.saved_tensors[0].detach(), *ctx.rest), None, None, None, None


def _sample(scene: Scene) -> tuple[Any, ...]:
    return scene.uniform(scene.size.masks, 1, 28, 28), scene.scattered_boxes(scene.size.masks), *scene.size.image, 1


OPS = (
    OpDefinition(
        name="detops::paste_masks",
        schema="(Tensor masks, Tensor boxes, SymInt height, SymInt width, int padding) -> Tensor",
        check=_check,
        fake=lambda masks, boxes, height, width, padding: masks.new_empty(masks.shape[0], 1, height, width),
        setup_context=_setup,
        backward=_differentiate,
        policy=Policy(geometry=("boxes",), features=("masks",), results=("masks",)),
        boxes=("boxes",),
        sample=_sample,
        decomposition=_OP,
        cpp=_OP,
        triton=_OP,
        onnx=_OP,
    ),
)
