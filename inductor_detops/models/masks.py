"""Mask pasting as one op. torchvision's loops over the detections and reads each box into Python."""

import torch
from torch import Tensor

from .stand_in import StandIn


def paste_masks_in_image(masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int) -> Tensor:
    return torch.ops.detops.paste_masks(masks[:, :1], boxes, img_shape[0], img_shape[1], padding)


STAND_INS = (
    StandIn(
        "models.detection.roi_heads:paste_masks_in_image",
        paste_masks_in_image,
        mirrors={
            "models.detection.roi_heads:paste_masks_in_image": "7cc1b84f637f",
            "models.detection.roi_heads:paste_mask_in_image": "6ddcb40ec5be",
            "models.detection.roi_heads:expand_masks": "d15037371fb9",
            "models.detection.roi_heads:expand_boxes": "643fdda63f97",
        },
    ),
)
