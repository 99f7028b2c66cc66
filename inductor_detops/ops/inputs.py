"""Seeded inputs like a detector's, for the ops' samples, the GPU trial, the benchmark and the tests."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Size:
    image: tuple[int, int]
    channels: int
    boxes: int
    classes: int
    rois: int
    bins: int
    masks: int


# FULL is Mask R-CNN's on one image. SMALL still fills a GPU, and takes the CPU reference a moment.
FULL = Size(image=(800, 1216), channels=256, boxes=10_000, classes=80, rois=1000, bins=7, masks=100)
SMALL = Size(image=(480, 640), channels=64, boxes=3000, classes=20, rois=400, bins=7, masks=20)


class Scene:
    """Draws tensors on the CPU from a generator of its own, so that every process draws the same ones."""

    def __init__(self, size: Size = FULL, seed: int = 0, dtype: torch.dtype = torch.float32) -> None:
        self.size, self.bins, self.dtype = size, (size.bins, size.bins), dtype
        self.generator = torch.Generator().manual_seed(seed)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=self.dtype, generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, generator=self.generator)

    def sides(self, count: int) -> Tensor:
        """Log-uniform from 2% to 50% of the image's short side, which is 16 to 400 px at full size."""
        return 0.02 * 25 ** self.uniform(count, 2) * min(self.size.image)

    def scattered_boxes(self, count: int) -> Tensor:
        sides = self.sides(count)
        corner = self.uniform(count, 2) * (torch.tensor(self.size.image[::-1]) - sides)
        return torch.cat([corner, corner + sides], 1)

    def around(self, leaders: Tensor, each: int) -> Tensor:
        """Clusters: each corner strays from its leader's by a deviation of 5% of the side."""
        boxes = leaders.repeat_interleave(each, 0)
        return boxes + 0.05 * self.normal(*boxes.shape) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)

    def turned(self, boxes: Tensor) -> Tensor:
        """As rotated boxes. The angle follows the place, so that the boxes of a cluster turn alike."""
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        degrees = centres.sum(1, keepdim=True) * (720 / min(self.size.image)) + 3 * self.normal(len(boxes), 1)
        return torch.cat([centres, boxes[:, 2:] - boxes[:, :2], degrees % 360 - 180], 1)

    def scores(self, count: int) -> Tensor:
        """No two are equal: other libraries, and torchvision's ``batched_nms``, leave the order of ties open."""
        return torch.randperm(count, generator=self.generator) / count

    def candidates(self) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes, scores and classes, in clusters of four as a detector's are."""
        boxes = self.around(self.scattered_boxes(self.size.boxes // 4), 4)
        return boxes, self.scores(len(boxes)), torch.arange(len(boxes)) // 4 % self.size.classes

    def maps(self, stride: int, channels: int | None = None) -> Tensor:
        return self.uniform(1, channels or self.size.channels, *(-(-side // stride) for side in self.size.image)) - 0.5

    def scattered_rois(self, count: int | None = None) -> Tensor:
        return torch.nn.functional.pad(self.scattered_boxes(count or self.size.rois), (1, 0))
