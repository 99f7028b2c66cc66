"""Resizing and padding for images of any size, with one compilation.

The resized size is computed with eager's own float64 arithmetic, so it is eager's to the pixel. Images of a fixed size
take the stock path.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..._compat.shapes import as_size, is_static, typical_value
from ..._core.precision import widen
from ...decompositions.tracing import assert_all
from ..sizes import on_host, pad_to_multiple
from .library import DETECTION, stand_in

Target = dict[str, Tensor] | None
_TOO_THIN = (
    "An image is too thin: resized to the model's max_size, its short side is less than a pixel. Crop or pad it."
)


def _resized_size(height: int, width: int, min_size: int, max_size: int) -> list[int]:
    sides, limits = on_host([height, width], torch.float64), on_host([min_size, max_size], torch.float64)
    resized = (sides * torch.minimum(limits[0] / sides.amin(), limits[1] / sides.amax())).long()
    assert_all(resized >= 1, _TOO_THIN)
    typical = [typical_value(height), typical_value(width)]
    scale = min(typical_value(min_size) / min(typical), typical_value(max_size) / max(typical))
    return [as_size(resized[axis], int(typical[axis] * scale)) for axis in range(2)]


@stand_in(f"{DETECTION}.transform:_resize_image_and_masks", "3bcb79dff66a")
def resize_image_and_masks(
    original: Callable[..., Any], image: Tensor, min_size: int, max_size: int, target: Target, fixed_size: Any
) -> tuple[Tensor, Target]:
    height, width = image.shape[-2:]
    if fixed_size is not None or (is_static(height) and is_static(width) and is_static(min_size)):
        return original(image, min_size, max_size, target, fixed_size)
    size = _resized_size(height, width, min_size, max_size)
    if target is not None and "masks" in target:
        target["masks"] = interpolate(target["masks"][:, None].float(), size)[:, 0].byte()
    return interpolate(image[None], size, mode="bilinear")[0], target


@stand_in(
    f"{DETECTION}.transform:GeneralizedRCNNTransform.batch_images",
    "7ea95e7599f2",
    helpers=("GeneralizedRCNNTransform.max_by_axis",),
)
def batch_images(original: Callable[..., Tensor], self: Any, images: list[Tensor], size_divisible: int) -> Tensor:
    if all([is_static(size) for image in images for size in image.shape[1:]]):  # noqa: C419 (Dynamo needs the list)
        return original(self, images, size_divisible)
    return pad_to_multiple(images, size_divisible)


@stand_in(f"{DETECTION}.transform:GeneralizedRCNNTransform.torch_choice", "89a07afb394c")
def torch_choice(self: Any, sizes: list[int]) -> int:
    """The size for one training image. As an unbacked size, all choices share one graph."""
    if len(sizes) == 1:
        return sizes[0]
    return as_size(on_host(sizes)[torch.randint(len(sizes), (1,), device="cpu")][0], typical_value(sizes[-1]))


@stand_in(f"{DETECTION}.transform:resize_boxes")
@stand_in(f"{DETECTION}.transform:resize_keypoints")
def in_fp32(original: Callable[..., Tensor], points: Tensor, old_size: Any, new_size: Any) -> Tensor:
    return original(widen(points), old_size, new_size)
