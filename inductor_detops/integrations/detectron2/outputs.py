"""Masks and keypoints without a loop over the detections."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.precision import widen
from ..heatmaps import locate_peaks
from ..sampled_masks import paste_by_sampling
from .library import stand_in

_MASK_OPS = "detectron2.layers.mask_ops"


@stand_in(
    "detectron2.structures.masks:ROIMasks.to_bitmasks",
    "22a82977c575",
    helpers=(f"{_MASK_OPS}:paste_masks_in_image", f"{_MASK_OPS}:_do_paste_mask"),
    keeps=("BitMasks",),
)
def to_bitmasks(original: Callable[..., Any], self: Any, boxes: Any, height: Any, width: Any, threshold: float) -> Any:
    from detectron2.structures import masks as home

    if isinstance(height, Tensor) or threshold <= 0 or self.tensor.shape[1] != self.tensor.shape[2]:
        return original(self, boxes, height, width, threshold)
    return home.BitMasks(paste_by_sampling(self.tensor, boxes.tensor, height, width) >= threshold)


@stand_in("detectron2.structures.keypoints:heatmaps_to_keypoints", "f85c7e0e0c1e")
def heatmaps_to_keypoints(maps: Tensor, rois: Tensor) -> Tensor:
    """For each keypoint x, y, the peak's logit, and its share of a softmax over the heatmap."""
    points, logits = locate_peaks(maps, rois)
    shares = 1 / (maps - logits[:, :, None, None]).exp().sum((2, 3))
    return torch.cat([points, logits[:, :, None], shares[:, :, None]], 2).to(widen(maps).dtype)
