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
            return [without_padding(found) for image in images for found in self.run([image], *given)]
        starts = range(0, len(images), self.max_images)
        return [found for start in starts for found in self._batch(images[start : start + self.max_images], given)]

    def _batch(self, images: Sequence[Tensor], given: list[Tensor]) -> list[Found]:
        batch, sizes = padded_batch(images)
        flat = self.run(batch, sizes, *given)
        counts = flat.pop("image").bincount(minlength=len(images)).tolist()
        padded = {key for key, column in flat.items() if _has_size_of(column, batch)}
        smaller = next((image for image in images if image.shape != batch.shape[1:]), None)
        if padded and smaller is not None:
            # A column may have the batch's size by chance. One that was padded takes the size of another batch too.
            alone = self.run(*padded_batch([smaller]), *given)
            padded = {key for key in padded if _has_size_of(alone[key], smaller)}
        results: list[Found] = [{} for _ in images]
        for key, column in flat.items():
            for found, image, rows in zip(results, images, column.split(counts), strict=True):
                found[key] = rows[..., : image.shape[1], : image.shape[2]] if key in padded else rows
        return results


def _has_size_of(column: Tensor, pixels: Tensor) -> bool:
    return column.shape[1:][-2:] == pixels.shape[-2:]


def has_rows(found: Found) -> bool:
    """Whether it has four corners and a label for each score."""
    rows = found["scores"].shape
    return len(rows) == 1 and (found["labels"].shape, found["boxes"].shape) == (rows, (*rows, 4))


def without_padding(found: Found) -> Found:
    """The rows before ``count``, if these are results of ``padded=True``. A model's own ``count`` has rows itself."""
    if not isinstance(count := found.get("count"), Tensor) or count.dim():
        return found
    return {key: rows[: int(count)] for key, rows in found.items() if isinstance(rows, Tensor) and rows.dim()}


def as_bytes(image: Tensor) -> Tensor:
    return (image * 255).round().clamp(0, 255).byte() if image.is_floating_point() else image


def in_words(thresholds: Sequence[float]) -> str:
    return ", ".join(f"{name} {value}" for name, value in zip(THRESHOLDS, thresholds, strict=True))


def as_numbers(thresholds: Sequence[Tensor]) -> list[float]:
    """The shortest decimals that give these tensors."""
    return [float(str(each.numpy())) if each.is_floating_point() else int(each) for each in thresholds]
