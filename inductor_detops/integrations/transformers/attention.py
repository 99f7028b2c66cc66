"""Deformable DETR's attention as weighted sums of rows.

Its encoder asks at every cell of the maps, where Inductor's ``grid_sample`` takes several times as long as eager's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..sizes import on_host
from .processors import MODELS, TRANSFORMERS

_ATTENTION = f"{MODELS}.deformable_detr.modeling_deformable_detr:MultiScaleDeformableAttention.forward"


@TRANSFORMERS.stand_in(_ATTENTION, "45923b916c90")
def attend(original: Callable[..., Tensor], self: Any, value: Tensor, *args: Any) -> Tensor:
    _, sizes, _, locations, weights, _ = args
    if not (value.is_cpu and value.dtype == locations.dtype == weights.dtype == torch.float32):
        return original(self, value, *args)
    images, cells, heads, channels = value.shape
    queries, points = locations.shape[1], locations.shape[4]
    heights, widths = (on_host([size[axis] for size in sizes], torch.int32) for axis in range(2))
    starts = (heights * widths).cumsum(0).int() - heights * widths
    heights, widths, starts = (each[:, None].expand(-1, points).flatten() for each in (heights, widths, starts))
    across, down = (_taps(locations[..., axis].flatten(3), side) for axis, side in enumerate((widths, heights)))
    image, head = torch.arange(images, dtype=torch.int32), torch.arange(heads, dtype=torch.int32)
    first = image[:, None, None, None] * (cells * heads) + head[:, None]
    rows = torch.cat([first + (starts + y * widths + x) * heads for y, _ in down for x, _ in across], 3)
    shares = torch.cat([weights.flatten(3) * y * x for _, y in down for _, x in across], 3)
    sums = torch.nn.functional.embedding_bag(
        rows.flatten(0, 2), value.flatten(0, 2), mode="sum", per_sample_weights=shares.flatten(0, 2)
    )
    return sums.view(images, queries, heads * channels)


def _taps(location: Tensor, cells: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The two cells around each location along one axis, and their shares. One outside the map has none."""
    source = location * cells - 0.5
    low, taps = source.floor(), []
    for cell, share in (low, 1 - (source - low)), (low + 1, source - low):
        inside = (cell >= 0) & (cell < cells)
        taps.append((torch.where(inside, cell, 0).int(), share * inside))
    return taps
