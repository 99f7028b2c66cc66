"""Other libraries' angles as the ops take them: in degrees, anticlockwise."""

import math

import torch
from torch import Tensor

from .._core.precision import widen


def in_degrees(boxes: Tensor, radians: bool, clockwise: bool) -> Tensor:
    """The angle is the last column."""
    if not (radians or clockwise):
        return boxes
    boxes, factor = widen(boxes), (180 / math.pi if radians else 1) * (-1 if clockwise else 1)
    return torch.cat([boxes[..., :-1], boxes[..., -1:] * factor], -1)
