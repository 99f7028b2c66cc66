"""The cosine and sine of an angle in degrees, exact at right angles."""

import math

import torch
from torch import Tensor


def direction(degrees: Tensor) -> tuple[Tensor, Tensor]:
    """A box's width runs along (cos, -sin) and its height along (sin, cos): anticlockwise, where y points down."""
    degrees = torch.fmod(degrees, 360)
    quarters = (degrees.detach() / 90).round()
    rest = (degrees - 90 * quarters) * (math.pi / 180)
    quarters = quarters - 4 * (quarters / 4).floor()
    cos, sin = (torch.where(quarters >= 2, -each, each) for each in (rest.cos(), rest.sin()))
    is_odd = (quarters == 1) | (quarters == 3)
    return torch.where(is_odd, -sin, cos), torch.where(is_odd, cos, sin)
