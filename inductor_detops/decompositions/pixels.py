"""Feature maps as one table with a row of channels for each pixel, so that a sample is an index.

The last row is spare and holds zeros. Whatever must read or write nothing goes there, since a weight of zero would not
stop a NaN.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_table(maps: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    rows = [features.permute(0, 2, 3, 1).flatten(0, 2).to(dtype) for features in maps]
    return torch.cat([*rows, rows[0].new_zeros(1, rows[0].shape[1])])


def from_table(table: Tensor, batch_size: int, sizes: Sequence[tuple[int, int]]) -> list[Tensor]:
    parts = table.split_with_sizes([*(batch_size * height * width for height, width in sizes), 1])
    return [
        part.view(batch_size, height, width, table.shape[1]).permute(0, 3, 1, 2)
        for part, (height, width) in zip(parts[:-1], sizes, strict=True)
    ]
