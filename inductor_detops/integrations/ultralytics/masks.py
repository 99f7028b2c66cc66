"""Masks from prototypes, on a number of detections that depends on data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .library import stand_in


@stand_in("ultralytics.utils.ops:process_mask", "88c52e1af6f8", keeps=("crop_mask",))
def masks_from_prototypes(
    original: Callable[..., Tensor], prototypes: Tensor, weights: Tensor, boxes: Tensor, size: Any, upsample: bool
) -> Tensor:
    """Mixing and resizing are both linear. So the few prototypes are widened, and each mask only blends rows."""
    from ultralytics.utils import ops as home

    if not upsample:
        return original(prototypes, weights, boxes, size, upsample)
    (height, width), rows = size, prototypes.shape[1]
    widened = interpolate(prototypes.float()[None], (rows, width), mode="bilinear")[0]
    lines = (weights @ widened.flatten(1)).unflatten(1, (rows, width))
    source = ((torch.arange(height, device=lines.device) + 0.5) * rows / height - 0.5).clamp(min=0)
    above, beyond = source.long(), source.frac()[:, None]
    logits = lines[:, above] * (1 - beyond) + lines[:, (above + 1).clamp(max=rows - 1)] * beyond
    return home.crop_mask((logits > 0).byte(), boxes)
