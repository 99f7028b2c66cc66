"""RoIPool: the maximum over each bin of whole pixels.

A loop walks all bins together, a pixel at a time in row-major order, to find where each maximum is. It takes as many
steps as the largest bin has pixels. The result is then one gather, which autograd can differentiate.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from .geometry import read_rois, whole_pixel_bins
from .pixels import from_table, to_table
from .precision import as_result
from .tracing import while_loop

# The reference starts from this value in fp64 too.
_LOWEST = torch.finfo(torch.float32).min


def roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(input, rois)
    batch_size, channels, height, width = input.shape
    checked = read_rois("roi_pool", rois, batch_size, dtype)
    top, bottom = whole_pixel_bins(checked.y, spatial_scale, pooled_height, height, end_inclusive=True)
    left, right = whole_pixel_bins(checked.x, spatial_scale, pooled_width, width, end_inclusive=True)

    origin = checked.image[:, None, None] * (height * width)
    corner = origin + top[:, :, None] * width + left[:, None, :]
    bin_width = (right - left)[:, None, :]
    area = torch.where(checked.finite[:, None, None], (bottom - top)[:, :, None] * bin_width, 0)

    table = to_table([input], dtype)
    shape = (rois.shape[0], pooled_height, pooled_width, channels)
    start = (area.new_zeros(()), table.new_full(shape, _LOWEST), area.new_full(shape, -1))
    constants = (area, corner, bin_width.clamp(min=1), area.new_full((), width), table.detach())
    _, _, pixel = while_loop(_unfinished, _visit, start, constants)

    found = pixel >= 0
    maximum = table[torch.where(found, pixel, table.shape[0] - 1), torch.arange(channels, device=pixel.device)]
    output = checked.nan_unless_finite(torch.where(found | (area == 0)[..., None], maximum, _LOWEST))
    argmax = torch.where(found, pixel - origin[..., None], -1)
    return as_result(output.permute(0, 3, 1, 2), input.dtype), as_result(argmax.permute(0, 3, 1, 2), torch.int32)


def _unfinished(step: Tensor, _best: Tensor, _pixel: Tensor, area: Tensor, *_: Tensor) -> Tensor:
    return (step < area).any()


def _visit(step: Tensor, best: Tensor, best_pixel: Tensor, *constants: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    area, corner, bin_width, map_width, table = constants
    inside = step < area
    pixel = torch.where(inside, corner + step // bin_width * map_width + step % bin_width, 0)
    value = table[pixel]
    better = inside[..., None] & (value > best)
    return step + 1, torch.where(better, value, best), torch.where(better, pixel[..., None], best_pixel)


def roi_pool_backward(grad: Tensor, rois: Tensor, argmax: Tensor, *rest: Any) -> Tensor:
    batch_size, channels, height, width = rest[-4:]
    dtype = compute_dtype(grad, rois)
    checked = read_rois("roi_pool", rois, batch_size, dtype)
    spare = batch_size * height * width
    found = checked.finite[:, None, None, None] & (argmax >= 0) & (argmax < height * width)
    pixel = torch.where(found, checked.image[:, None, None, None] * (height * width) + argmax, spare).clamp(max=spare)
    pixel, values = (tensor.permute(0, 2, 3, 1).flatten(0, 2) for tensor in (pixel, grad.to(dtype)))
    table = values.new_zeros(spare + 1, channels).scatter_add(0, pixel, values)
    return as_result(from_table(table, batch_size, [(height, width)])[0], grad.dtype)
