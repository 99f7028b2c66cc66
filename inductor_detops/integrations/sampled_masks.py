"""Masks pasted by sampling them at each pixel's centre, as detectron2 and MMDetection do.

The sampling is bilinear with zeros outside the mask, and so separable: rows are stretched first, then blended.
"""

import torch
from torch import Tensor

from .._core.precision import widen
from .storing import stored


def paste_by_sampling(masks: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """``[N,height,width]`` from ``[N,M,M]``. Inductor fuses a threshold behind it, and never stores these floats."""
    count, rows, columns = masks.shape
    framed = torch.nn.functional.pad(widen(masks), (0, 1, 0, 1))
    x, y = _taps(boxes[:, 0], boxes[:, 2], columns, width), _taps(boxes[:, 1], boxes[:, 3], rows, height)
    left, right = [framed.gather(2, i[:, None].expand(count, rows + 1, width)) * w[:, None] for i, w in x]
    lines, each = left + right, torch.arange(count, device=masks.device)[:, None]
    above, below = [lines[each, i] * w[:, :, None] for i, w in y]
    return above + below


def _taps(start: Tensor, end: Tensor, cells: int, pixels: int) -> list[tuple[Tensor, Tensor]]:
    """The two cells that each pixel along one axis reads, and their weights. Index ``cells`` is the frame of zeros."""
    start, end = widen(start)[:, None], widen(end)[:, None]
    pixel = torch.arange(pixels, device=start.device).to(start.dtype)
    source = (pixel + 0.5 - start) / (end - start) * cells - 0.5
    source = torch.where(source.isinf(), (cells - 1) / 2, source)  # A box with no width shows the mask's middle.
    near = (source > -1) & (source < cells)
    if start.is_cpu:  # There the libraries paste no further than a pixel beyond the box, which a low threshold shows.
        near = near & (pixel >= start.floor() - 1) & (pixel < end.ceil() + 1)
    source = torch.where(near, source, -1)
    low = source.floor()
    beyond = source - low
    indices = stored([torch.where(low < 0, cells, low).long(), (low + 1).long()])
    return list(zip(indices, stored([1 - beyond, beyond]), strict=True))
