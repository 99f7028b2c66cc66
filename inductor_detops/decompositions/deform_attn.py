"""Multi-scale deformable attention as four gathers, one for each cell around a point, and its gradient."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from .precision import as_result
from .tracing import assert_all, is_traced

_BAD_SHAPES = "ms_deform_attn: spatial_shapes must be positive, and add up to the cells of value."


class _Cell(NamedTuple):
    """One of the four around each point, as [B, Q, heads, levels, points]. Off the map it is the table's spare row."""

    row: Tensor
    share: Tensor
    by_x: Tensor  # The slopes of the share.
    by_y: Tensor


def _cells(value: Tensor, shapes: Tensor, locations: Tensor, finite: Tensor) -> Iterator[_Cell]:
    images, cells, heads, _ = value.shape
    heights, widths = shapes[:, :, None].unbind(1)
    fits = ((heights > 0) & (widths > 0) & (heights <= cells) & (widths <= cells)).all() & (
        (heights * widths).sum() == cells
    )
    if is_traced(fits):
        assert_all(fits, _BAD_SHAPES)
    elif not fits:
        raise RuntimeError(_BAD_SHAPES)
    starts = (heights * widths).cumsum(0) - heights * widths
    image, head = (torch.arange(count, device=value.device)[:, None, None] for count in (images, heads))
    first, taps = image[..., None, None] * cells + starts, []
    for axis, size in (1, heights), (0, widths):
        position = torch.where(finite, locations[..., axis], -2).clamp(-2, 2) * size - 0.5
        low = position.detach().floor()
        sides = (low.long(), 1 - (position - low), -size), (low.long() + 1, position - low, size)
        taps.append([(cell, (cell >= 0) & (cell < size), share, slope) for cell, share, slope in sides])
    for (y, has_y, down, by_y), (x, has_x, across, by_x) in product(*taps):
        # A compiler may move the check after the loads, so they must be safe without it.
        row = torch.where(has_y & has_x & fits, (first + y * widths + x) * heads + head, images * cells * heads)
        yield _Cell(row, down * across, down * by_x, across * by_y)


def _prepared(value: Tensor, locations: Tensor, weights: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """The values as rows and a spare one of zeros, the locations, the weights, and which points are finite."""
    dtype = compute_dtype(value, locations, weights, *others)
    rows, locations, weights = value.to(dtype).flatten(0, 2), locations.to(dtype), weights.to(dtype)
    finite = locations.isfinite().all(-1) & weights.isfinite()
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), locations, torch.where(finite, weights, 0), finite


def ms_deform_attn(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    table, locations, weights, finite = _prepared(value, locations, weights)
    output = torch.where(finite, torch.zeros_like(weights), torch.nan).sum((3, 4))[..., None]
    for cell in _cells(value, shapes, locations, finite):
        output = output + (table[cell.row] * (weights * cell.share)[..., None]).sum((3, 4))
    return as_result(output.flatten(2), value.dtype)


def ms_deform_attn_backward(
    grad: Tensor, value: Tensor, shapes: Tensor, given_locations: Tensor, given_weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    table, locations, weights, finite = _prepared(value, given_locations, given_weights, grad)
    incoming = grad.to(table.dtype).unflatten(2, value.shape[2:])[:, :, :, None, None]
    sums = torch.zeros_like(table)
    by_weight = by_x = by_y = torch.zeros_like(weights)
    for cell in _cells(value, shapes, locations, finite):
        sums = sums.index_add(0, cell.row.flatten(), (incoming * (weights * cell.share)[..., None]).flatten(0, 4))
        dot = torch.where(cell.row < table.shape[0] - 1, (table[cell.row] * incoming).sum(-1), 0)
        by_weight, by_x, by_y = by_weight + dot * cell.share, by_x + dot * cell.by_x, by_y + dot * cell.by_y
    return (
        as_result(sums[:-1].view(value.shape), value.dtype),
        as_result(torch.stack([by_x * weights, by_y * weights], -1), given_locations.dtype),
        as_result(by_weight, given_weights.dtype),
    )
