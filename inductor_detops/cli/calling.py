"""An exported detector of any signature, called as torchvision's are: a list of images in, a list of dicts out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..deploy.batches import padded_batch
from ..deploy.calls import THRESHOLDS

Found = dict[str, Tensor]


@dataclass(frozen=True)
class ExportedModel:
    """``run`` takes the file's own arguments. ``max_images`` is 0 if the first is a list of one image."""

    run: Callable[..., Any]
    max_images: int = 0
    thresholds: Sequence[float] = ()
    takes_bytes: bool = False

    def __call__(self, images: Sequence[Tensor]) -> list[Found]:
        images = [as_bytes(image) for image in images] if self.takes_bytes else images
        dtypes = THRESHOLDS.values()
        given = [torch.tensor(value, dtype=dtype) for value, dtype in zip(self.thresholds, dtypes, strict=False)]
        if not self.max_images:
            return [found for image in images for found in self.run([image], *given)]
        starts = range(0, len(images), self.max_images)
        return [found for start in starts for found in self._batch(images[start : start + self.max_images], given)]

    def _batch(self, images: Sequence[Tensor], given: list[Tensor]) -> list[Found]:
        batch, sizes = padded_batch(images)
        flat = self.run(batch, sizes, *given)
        counts = flat.pop("image").bincount(minlength=len(images)).tolist()
        results: list[Found] = [{} for _ in images]
        for key, column in flat.items():
            is_padded = key != "keypoints" and column.shape[1:][-2:] == batch.shape[2:]
            for found, image, rows in zip(results, images, column.split(counts), strict=True):
                found[key] = rows[..., : image.shape[1], : image.shape[2]] if is_padded else rows
        return results


def as_bytes(image: Tensor) -> Tensor:
    return (image * 255).round().clamp(0, 255).byte() if image.is_floating_point() else image


def in_words(thresholds: Sequence[float]) -> str:
    return ", ".join(f"{name} {value}" for name, value in zip(THRESHOLDS, thresholds, strict=True))


def as_numbers(thresholds: Sequence[Tensor]) -> list[float]:
    """The shortest decimals that give these tensors."""
    return [float(str(each.numpy())) if each.is_floating_point() else int(each) for each in thresholds]
