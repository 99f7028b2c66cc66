"""The calls on which ``detops export`` compares a new file with eager."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..deploy.thresholds import call_at, find_thresholds, restoring
from ..zoo.agreement import Agreement, compare_detections
from .calling import ExportedModel, Found, in_words


def comparisons(
    file: ExportedModel, model: Any, pictures: Sequence[Tensor], expected: Found
) -> Iterator[tuple[str, Agreement]]:
    """Each with the words for its call. ``expected`` is what eager finds in the first of two pictures."""
    crops_masks = getattr(model, "crops_masks", False)

    def compare(words: str, images: list[Tensor], thresholds: Sequence[float]) -> Iterator[tuple[str, Agreement]]:
        wanted = _in_eager(model, [image.clone() for image in images], thresholds)
        for first, second in zip(wanted, replace(file, thresholds=thresholds)(images), strict=True):
            yield words, compare_detections(first, second, crops_masks=crops_masks)

    (found,) = file(pictures[:1])
    yield "on a second picture", compare_detections(expected, found, crops_masks=crops_masks)
    if file.max_images > 1:
        batch = [pictures[index % 2] for index in range(file.max_images)]
        yield from compare(f"on a batch of {file.max_images}", batch, file.thresholds)
    for index, value in enumerate(_stricter(file.thresholds, expected["scores"])):
        changed = [*file.thresholds[:index], value, *file.thresholds[index + 1 :]]
        yield from compare(f"with {in_words(changed)}", [pictures[0]], changed)


def _stricter(thresholds: Sequence[float], scores: Tensor) -> list[float]:
    """The score lies in the widest gap between two detections, where no rounding can tip one over it."""
    if not thresholds:
        return []
    steps = scores.sort().values.tolist() + [1.0] * (len(scores) == 1)
    low, high = max(itertools.pairwise(steps), key=lambda pair: pair[1] - pair[0])
    return [round((low + high) / 2, 6), round(thresholds[1] / 2, 6), (len(scores) + 1) // 2]


def _in_eager(model: Any, images: list[Tensor], thresholds: Sequence[float]) -> list[Found]:
    found = find_thresholds(model) if thresholds else []
    with restoring(model, found):
        return call_at(model, images, found, thresholds)
