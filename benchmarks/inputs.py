"""The benchmark's own arrangements of the package's seeded boxes, and the photograph."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from inductor_detops.ops.inputs import Scene

CLUSTER = 30
# The sweep keeps the density that this many boxes have in the scene's image.
_BOXES_PER_IMAGE = 5000


def clustered_boxes(scene: Scene, count: int) -> Tensor:
    return scene.around(scene.scattered_boxes(-(-count // CLUSTER)), CLUSTER)[:count]


def boxes_at_constant_density(scene: Scene, count: int, clustered: bool) -> Tensor:
    """The image grows with the count. It holds the centres only: for few boxes it is smaller than a box."""
    drawn = -(-count // CLUSTER) if clustered else count
    image = torch.tensor(scene.size.image[::-1]) * math.sqrt(count / _BOXES_PER_IMAGE)
    sides, centres = scene.sides(drawn), scene.uniform(drawn, 2) * image
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], 1)
    return scene.around(boxes, CLUSTER)[:count] if clustered else boxes


def photograph() -> Tensor:
    import skimage.data

    image = torch.from_numpy(skimage.data.coffee()).permute(2, 0, 1).float() / 255
    return interpolate(image[None], (480, 640), mode="area")[0].contiguous()
