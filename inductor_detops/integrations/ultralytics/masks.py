"""Masks from prototypes, on a number of detections that depends on data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..storing import stored
from .library import stand_in


@stand_in("ultralytics.utils.ops:process_mask", "fb48e685de82", helpers=("crop_mask",))
def masks_from_prototypes(
    original: Callable[..., Tensor], prototypes: Tensor, weights: Tensor, boxes: Tensor, size: Any, upsample: bool
) -> Tensor:
    """Mixing and resizing are both linear. So the few prototypes are widened, and each mask only blends rows."""
    if not upsample:
        return original(prototypes, weights, boxes, size, upsample)
    (height, width), rows = size, prototypes.shape[1]
    widened = interpolate(prototypes.float()[None], (rows, width), mode="bilinear")[0]
    lines = (weights @ widened.flatten(1)).unflatten(1, (rows, width))
    x, y = (torch.arange(side, device=lines.device) for side in (width, height))
    left, top, right, bottom = boxes[:, :, None].unbind(1)
    lines = torch.where(((left <= x) & (x < right))[:, None], lines, 0)
    source = ((y + 0.5) * rows / height - 0.5).clamp(min=0)
    taps = stored([source.long(), (source.floor() + 1).clamp(max=rows - 1).long()])
    shares = stored([share * ((top <= y) & (y < bottom)) for share in (1 - source.frac(), source.frac())])
    logits = lines[:, taps[0]] * shares[0][:, :, None] + lines[:, taps[1]] * shares[1][:, :, None]
    return (logits > 0).float().byte()  # Only the conversion of floats to bytes is vectorised.
