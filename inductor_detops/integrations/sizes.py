"""Sizes that are computed from the sizes of images, for one compilation whatever those are.

They are computed in tensors and read back as unbacked sizes. So the rest of the model sees plain symbols instead of a
deep expression, and nothing can guard on the orientation or on a level that is one cell high.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat.dispatcher import check
from .._compat.dynamo import guard_scalar
from .._compat.shapes import as_size, is_static, typical_value
from .input_sizes import declare_varying_sizes


def on_host(values: list[Any], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.stack([torch.full((), value, dtype=dtype, device="cpu") for value in values])


def pad_to_multiple(images: Sequence[Tensor], multiple: int, value: float = 0) -> Tensor:
    """One batch. Each image is padded below and to the right, to the least multiple that holds them all."""
    padded, multiple = [], cast(int, guard_scalar(multiple))
    for axis in (-2, -1):
        sizes = [image.shape[axis] for image in images]
        typical = -(-max([typical_value(size) for size in sizes]) // multiple)
        if all([is_static(size) for size in sizes]):  # noqa: C419 (Dynamo needs the list)
            padded.append(multiple * typical)
            continue
        padded.append(multiple * as_size((on_host(sizes).amax() + multiple - 1) // multiple, typical))
        for size in sizes:
            check(size <= padded[-1])
    height, width = padded
    return torch.stack([pad(x, (0, width - x.shape[-1], 0, height - x.shape[-2]), value=value) for x in images])


def stride_of(batch: Tensor, most: int) -> int:
    return math.gcd(most, *batch.shape[2:])


def with_free_sides(batch: Tensor, stride: int) -> Tensor:
    """For a graph's input whose sides are multiples of ``stride`` already, before anything else reads it."""
    declare_varying_sizes([batch], None, False)
    return pad_to_multiple(batch.unbind(), stride)
