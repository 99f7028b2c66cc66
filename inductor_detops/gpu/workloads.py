"""Seeded inputs like a detector's for each op with a Triton kernel. This module imports torch alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..decompositions import DECOMPOSITIONS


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

_STRIDES = (4, 8, 16, 32)


class _Scene:
    def __init__(self, size: Size, device: torch.device | str) -> None:
        self.size, self.device, self.generator = size, device, torch.Generator().manual_seed(0)
        self.bins = (size.bins, size.bins)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator).to(self.device)

    def boxes(self, count: int) -> Tensor:
        """Inside the image, with sides log-uniform from 2% to 50% of its own."""
        image = torch.tensor(self.size.image[::-1], device=self.device)
        sides = 0.02 * 25 ** self.uniform(count, 2) * image
        corner = self.uniform(count, 2) * (image - sides)
        return torch.cat([corner, corner + sides], 1)

    def candidates(self) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes, scores and classes, in clusters of four as a detector's are."""
        count = self.size.boxes
        cluster = torch.arange(count, device=self.device) // 4
        boxes = self.boxes(count)[cluster] + 4 * self.uniform(count, 4)
        return boxes, self.uniform(count), cluster % self.size.classes

    def maps(self, stride: int, channels: int | None = None) -> Tensor:
        return self.uniform(1, channels or self.size.channels, *(-(-side // stride) for side in self.size.image)) - 0.5

    def rois(self) -> Tensor:
        return torch.nn.functional.pad(self.boxes(self.size.rois), (1, 0))

    def levels(self, rois: Tensor) -> Tensor:
        side = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
        return (side / 56).log2().floor().clamp(0, len(_STRIDES) - 1).long()


def _nms(scene: _Scene, op: str) -> tuple[Any, ...]:
    boxes, scores, classes = scene.candidates()
    if op == "nms_padded":
        return boxes, scores, 0.5, 300, 0.05, classes
    return (boxes, scores, classes, 0.5) if op == "batched_nms" else (boxes, scores, 0.5)


def _pool(scene: _Scene, op: str) -> tuple[Any, ...]:
    forward = op.strip("_").removesuffix("_backward")
    channels = max(scene.size.channels // 8, 1) * scene.size.bins**2 if forward.startswith("ps_") else None
    maps, rois, head = scene.maps(16, channels), scene.rois(), (1 / 16, *scene.bins)
    sampling = {"roi_align": (2, False), "ps_roi_align": (2,)}.get(forward, ())
    if op == forward:
        return maps, rois, *head, *sampling
    if forward == "roi_align":
        return scene.uniform(len(rois), maps.shape[1], *scene.bins), rois, *head, *maps.shape, *sampling
    pooled, index = DECOMPOSITIONS[f"torchvision::{forward}"](maps, rois, *head, *sampling)
    return scene.uniform(*pooled.shape), rois, index, *head, *sampling, *maps.shape


def _pyramid(scene: _Scene, op: str) -> tuple[Any, ...]:
    pyramid, rois = [scene.maps(stride) for stride in _STRIDES], scene.rois()
    placed = (rois, scene.levels(rois), [1 / stride for stride in _STRIDES])
    if not op.endswith("backward"):
        return pyramid, *placed, *scene.bins, 2, False
    extents = ([maps.shape[axis] for maps in pyramid] for axis in (2, 3))
    return scene.uniform(len(rois), scene.size.channels, *scene.bins), *placed, 1, *extents, 2, False


def _deform(scene: _Scene, op: str) -> tuple[Any, ...]:
    maps, channels = scene.maps(16), scene.size.channels
    weight, bias = scene.uniform(channels, channels, 3, 3) - 0.5, scene.uniform(channels)
    offset, mask = 4 * scene.uniform(1, 18, *maps.shape[2:]) - 2, scene.uniform(1, 9, *maps.shape[2:])
    arguments = (maps, weight, offset, mask, bias, *[1] * 8, True)
    return (scene.uniform(*maps.shape) - 0.5, *arguments) if op.endswith("backward") else arguments


def _paste(scene: _Scene, op: str) -> tuple[Any, ...]:
    return scene.uniform(scene.size.masks, 1, 28, 28), scene.boxes(scene.size.masks), *scene.size.image, 1


_BY_WORD: dict[str, Callable[[_Scene, str], tuple[Any, ...]]] = {
    "nms": _nms,
    "multiscale": _pyramid,
    "roi": _pool,
    "deform": _deform,
    "paste": _paste,
}


def workload(name: str, size: Size, device: torch.device | str) -> tuple[Any, ...]:
    """The arguments of the op's schema, in fp32 and NCHW."""
    op = name.split("::")[1]
    return next(build for word, build in _BY_WORD.items() if word in op)(_Scene(size, device), op)
