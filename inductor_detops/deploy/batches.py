"""A padded batch of 1 to N images as the list of N that a model is traced with, and its results as one dict.

Each place in that list is a *slot*. A slot with no image of its own repeats the last one, so that whatever the model
takes from all the sizes, such as their maximum, is as in eager. Its rows are left out of the results.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat.export import assert_dtype
from .._compat.shapes import as_size, is_known, is_static, set_typical_value, typical_value
from ..decompositions.tracing import assert_all
from .calls import SMALLEST_SIDE

CANNOT = "The model cannot be exported with max_images"


def example_batch(images: Sequence[Tensor], most: int, fixed_size: bool) -> tuple[Tensor, Tensor]:
    if isinstance(most, bool) or not isinstance(most, int):
        raise TypeError(f"max_images is {most!r}, but must be an int.")
    if len(images) > most:
        raise ValueError(f"max_images is {most}, but must be at least the number of example images, {len(images)}.")
    if len({(image.shape[0], image.dtype, image.device) for image in images}) > 1:
        raise ValueError("With max_images, the example images must have one dtype, device and number of channels.")
    if fixed_size and len({image.shape for image in images}) > 1:
        raise ValueError("With max_images and fixed_size=True, the example images must have one size.")
    return padded_batch([*images] * (2 if len(images) == 1 < most else 1))  # Export takes a size of 1 for a constant.


def padded_batch(images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The first two arguments of a program with ``max_images``."""
    sizes = torch.tensor([image.shape[1:] for image in images], device=images[0].device)
    height, width = sizes.amax(0).tolist()
    return torch.stack([pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]).contiguous(), sizes


def to_slots(images: Tensor, sizes: Tensor, most: int) -> tuple[list[Tensor], list[Any]]:
    """Each slot's image, and 1 or 0 for whether that is its own.

    ``skip_absent`` finds the number of images and those flags as the first sizes that the graph reads from tensors.
    """
    torch._check(sizes.shape[0] == images.shape[0])
    assert_dtype(images)
    assert_dtype(sizes)
    # Counted, since tracing assumes that a size of an input is at least 2.
    total = (sizes[:, 0] == sizes[:, 0]).sum()
    assert_all((total >= 1) & (total <= most), f"images must hold from 1 to {most} images.")
    count = as_size(total, typical_value(images.shape[0])) if most > 1 else 1
    torch._check(count <= most)
    present = [1, *[_as_flag(total > slot) for slot in range(1, most)]]
    rows = torch.arange(most, device=images.device).minimum(torch.full((), count - 1, device=images.device))
    height, width = images.shape[2:]
    limits = torch.stack([torch.full((), side, device=images.device) for side in (height, width)])
    if is_static(height) and is_static(width):
        assert_all(sizes == limits, f"Each row of sizes must be {height}, {width}: the program has a fixed size.")
        return [images.index_select(0, rows[slot : slot + 1])[0] for slot in range(most)], present
    assert_all(
        (sizes >= SMALLEST_SIDE) & (sizes <= limits),
        f"sizes must hold each image's height and width, from {SMALLEST_SIDE} up to the height and width of images.",
    )
    sizes = sizes.clamp(min=SMALLEST_SIDE).minimum(limits).index_select(0, rows)  # ONNX has no assertions.
    slots = []
    for slot in range(most):
        image = images.index_select(0, rows[slot : slot + 1])[0]
        for axis in (1, 2):
            side = as_size(sizes[slot, axis - 1], typical_value(image.shape[axis]))
            torch._check(side >= SMALLEST_SIDE)
            torch._check(side <= image.shape[axis])
            image = image.narrow(axis, 0, side)
        slots.append(image)
    return slots, present


def _as_flag(condition: Tensor) -> Any:
    flag = condition.long().item()
    torch._check(flag >= 0)
    torch._check(flag <= 1)
    set_typical_value(flag, 1)
    return flag


def flattened(results: Any, slots: list[Tensor], present: list[Any], batch: Tensor) -> dict[str, Tensor]:
    _check_results(results, len(slots))
    columns: dict[str, list[Tensor]] = {key: [] for key in [*results[0], "image"]}
    for slot, (found, image) in enumerate(zip(results, slots, strict=True)):
        rows = found["boxes"].shape[0]
        kept = rows * present[slot]
        torch._check(kept <= rows)
        for key, value in found.items():
            if not is_known(value.shape[0] == rows):
                torch._check(value.shape[0] == rows)
            value = value.narrow(0, 0, kept) if slot else value
            if value.dim() >= 3 and not is_static(image.shape[1]) and _are_equal(value.shape[-2:], image.shape[1:]):
                value = pad(value, (0, batch.shape[3] - image.shape[2], 0, batch.shape[2] - image.shape[1]))
            if slot and not _are_equal(value.shape[1:], columns[key][0].shape[1:]):
                raise RuntimeError(
                    f"{CANNOT}: the rows of {key!r} have another shape for each image, and it is not the image's."
                )
            columns[key].append(value)
        columns["image"].append(torch.full((kept,), slot, device=batch.device))
    return {key: torch.cat(parts) for key, parts in columns.items()}


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all([is_known(a == b) for a, b in zip(first, second, strict=True)])  # noqa: C419


def _check_results(results: Any, count: int) -> None:
    wanted = f"{CANNOT}: it must return a list with a dict for each image, which has 'boxes'."
    if not isinstance(results, list | tuple) or len(results) != count:
        raise TypeError(wanted)
    for found in results:
        if not isinstance(found, dict) or "boxes" not in found or list(found) != list(results[0]):
            raise TypeError(wanted)
        if "image" in found:
            raise ValueError(f"{CANNOT}: its results have an 'image' already.")
        for key in ["boxes", *found]:
            if not isinstance(found[key], Tensor) or not found[key].dim() or not _may_fit(found[key], found["boxes"]):
                raise TypeError(f"{CANNOT}: {key!r} is not a tensor with one row for each box.")


def _may_fit(value: Tensor, boxes: Tensor) -> bool:
    rows, wanted = value.shape[0], boxes.shape[0]
    return is_static(rows) == is_static(wanted) and not is_known(rows != wanted)
