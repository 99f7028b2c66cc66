"""The helpers of ``torchvision.ops`` that branch on whether they were given any rows, without that branch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat.shapes import is_known
from .library import stand_in


@stand_in("torchvision.ops.boxes:masks_to_boxes")
def masks_to_boxes(original: Callable[..., Tensor], masks: Tensor) -> Tensor:
    if is_known(masks.numel() == 0) or is_known(masks.shape[0] > 0):
        return original(masks)
    return original(torch.cat([masks, masks.new_ones(1, *masks.shape[1:])]))[:-1]


@stand_in("torchvision.ops.ciou_loss:complete_box_iou_loss")
@stand_in("torchvision.ops.diou_loss:distance_box_iou_loss")
@stand_in("torchvision.ops.giou_loss:generalized_box_iou_loss")
def iou_loss(original: Callable[..., Tensor], first: Tensor, second: Tensor, reduction: str, *rest: Any) -> Tensor:
    if reduction != "mean":
        return original(first, second, reduction, *rest)
    losses = original(first, second, "none", *rest)
    return losses.sum() / max(losses.numel(), 1)
