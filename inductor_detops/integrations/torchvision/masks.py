"""Mask pasting as one op instead of a loop over the detections, and the mask loss without a branch for none."""

import torch
from torch import Tensor
from torchvision.models.detection import roi_heads

from .library import DETECTION, stand_in


@stand_in(
    f"{DETECTION}.roi_heads:paste_masks_in_image",
    "057ac1e89058",
    helpers=("paste_mask_in_image", "expand_masks", "expand_boxes"),
)
def paste_masks_in_image(masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int) -> Tensor:
    return torch.ops.detops.paste_masks(masks[:, :1], boxes, img_shape[0], img_shape[1], padding)


@stand_in(f"{DETECTION}.roi_heads:maskrcnn_loss", "a4aaf7027ffd", keeps=("project_masks_on_boxes",))
def maskrcnn_loss(
    logits: Tensor, proposals: list[Tensor], masks: list[Tensor], labels: list[Tensor], matches: list[Tensor]
) -> Tensor:
    wanted = [
        roi_heads.project_masks_on_boxes(per_image, boxes, rows, logits.shape[-1])
        for per_image, boxes, rows in zip(masks, proposals, matches, strict=True)
    ]
    classes = torch.cat([per_image[rows] for per_image, rows in zip(labels, matches, strict=True)])
    predicted = logits[torch.arange(classes.shape[0], device=logits.device), classes]
    total = torch.nn.functional.binary_cross_entropy_with_logits(predicted, torch.cat(wanted), reduction="sum")
    return total / max(predicted.numel(), 1)
