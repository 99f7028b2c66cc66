"""Each mask, framed with zeros, resized bilinearly to its box and placed in an image of zeros.

Resizing is separable: along each axis an image pixel is a weighted sum of two mask pixels. The index one past the
mask's end is spare and holds zero. It stands for the frame and for everything outside the box.
"""

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from .geometry import divide
from .precision import as_result

_Taps = list[tuple[Tensor, Tensor]]  # index and weight, both [N, pixels of the image along one axis]


def paste_masks(masks: Tensor, boxes: Tensor, height: int, width: int, padding: int) -> Tensor:
    dtype = compute_dtype(masks, boxes)
    count, _, mask_height, mask_width = masks.shape
    y, x = _taps(boxes.detach().to(dtype), (mask_height, mask_width), (height, width), padding)
    padded = torch.nn.functional.pad(masks[:, 0].to(dtype), (0, 1, 0, 1))
    left, right = (padded.gather(2, i[:, None].expand(count, mask_height + 1, width)) * w[:, None] for i, w in x)
    lines = left + right
    above, below = (lines.gather(1, i[..., None].expand(count, height, width)) * w[..., None] for i, w in y)
    return as_result((above + below)[:, None], masks.dtype)


def paste_masks_backward(grad: Tensor, boxes: Tensor, mask_height: int, mask_width: int, padding: int) -> Tensor:
    """The gradient of ``paste_masks`` by its masks."""
    dtype = compute_dtype(grad, boxes)
    count, _, height, width = grad.shape
    y, x = _taps(boxes.detach().to(dtype), (mask_height, mask_width), (height, width), padding)
    image = grad[:, 0].to(dtype)
    lines = image.new_zeros(count, mask_height + 1, width)
    for index, weight in y:
        lines = lines.scatter_add(1, index[..., None].expand(image.shape), image * weight[..., None])
    padded = image.new_zeros(count, mask_height + 1, mask_width + 1)
    for index, weight in x:
        padded = padded.scatter_add(2, index[:, None].expand(lines.shape), lines * weight[:, None])
    return as_result(padded[:, None, :-1, :-1], grad.dtype)


def _taps(boxes: Tensor, mask_size: tuple[int, int], image_size: tuple[int, int], padding: int) -> tuple[_Taps, _Taps]:
    # The box grows about its centre by as much as the frame adds to the mask's width.
    growth = divide(boxes.new_full((), mask_size[1] + 2 * padding), mask_size[1])
    centre = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    half = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * growth
    first, last = (centre - half).trunc(), (centre + half).trunc()
    finite = (first.isfinite() & last.isfinite()).all(1, keepdim=True)
    last = torch.where(finite, last, -1)
    y = _axis_taps(first[:, 1:], last[:, 1:], mask_size[0], image_size[0], padding)
    x = _axis_taps(first[:, :1], last[:, :1], mask_size[1], image_size[1], padding)
    return y, x


def _axis_taps(first: Tensor, last: Tensor, mask_size: int, image_size: int, padding: int) -> _Taps:
    pixel = torch.arange(image_size, device=first.device).to(first.dtype)
    inside = (pixel >= first) & (pixel <= last)
    framed = mask_size + 2 * padding
    step = first.new_full((), framed) / (last - first + 1)
    source = torch.where(inside, step * (pixel - first + 0.5) - 0.5, 0).clamp(min=0).clamp(max=framed - 1)
    low = source.floor()
    taps = []
    for framed_index, weight in ((low, 1 - (source - low)), (source.ceil(), source - low)):
        index = framed_index - padding
        taps.append((torch.where(inside & (index >= 0) & (index < mask_size), index, mask_size).long(), weight))
    return taps
