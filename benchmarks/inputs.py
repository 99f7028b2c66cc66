"""Boxes, scores and the photograph. They come from torch's global seed, so each process draws the same ones."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate

IMAGE = torch.tensor([1216.0, 800.0])
_CLUSTER = 30
# The sweep keeps the density that this many boxes have in IMAGE.
_BOXES_PER_IMAGE = 5000


def _sides(count: int) -> Tensor:
    return torch.empty(count, 2).uniform_(math.log(16), math.log(400)).exp()


def scattered_boxes(count: int) -> Tensor:
    """Sides are log-uniform from 16 to 400 px, and each box lies inside the image."""
    sides = _sides(count)
    corners = torch.rand(count, 2) * (IMAGE - sides)
    return torch.cat([corners, corners + sides], 1)


def _around(leaders: Tensor, count: int) -> Tensor:
    centres = leaders.repeat_interleave(_CLUSTER, 0)[:count]
    return centres + 0.05 * torch.randn(count, 4) * (centres[:, 2:] - centres[:, :2]).repeat(1, 2)


def clustered_boxes(count: int) -> Tensor:
    """Clusters of 30: each corner strays from its cluster's by a deviation of 5% of the side."""
    return _around(scattered_boxes(-(-count // _CLUSTER)), count)


def boxes_at_constant_density(count: int, clustered: bool) -> Tensor:
    """The image grows with the count. It holds the centres only: for few boxes it is smaller than a box."""
    drawn = -(-count // _CLUSTER) if clustered else count
    sides, centres = _sides(drawn), torch.rand(drawn, 2) * IMAGE * math.sqrt(count / _BOXES_PER_IMAGE)
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], 1)
    return _around(boxes, count) if clustered else boxes


def distinct_scores(count: int) -> Tensor:
    """No two are equal: the peers, and torchvision's ``batched_nms``, leave the order of ties open."""
    return torch.randperm(count) / count


def photograph() -> Tensor:
    import skimage.data

    image = torch.from_numpy(skimage.data.coffee()).permute(2, 0, 1).float() / 255
    return interpolate(image[None], (480, 640), mode="area")[0].contiguous()
