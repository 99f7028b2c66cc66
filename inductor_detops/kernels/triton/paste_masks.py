"""Resizes each mask to its box and writes it into an image of zeros.

A program writes 8 rows of 128 pixels of one image, each pixel once. It reads the box, and only if that covers any of
its pixels does it read the mask, four cells a pixel from a few cached lines. The traffic is that of filling the output.

Exactness: boxes grow by the padding and are truncated with the reference's arithmetic, so the same pixels are set.

Sharing: none.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .common import compute_dtype, divide, is_finite, load_corners, real, store_rounded, truncate
from .host import Host

_ROWS, _COLUMNS = 8, 128


@triton.jit
def _covered(low, high, growth):
    # The first and the last pixel of the grown box. One that is not finite ends before the image begins.
    centre, half = (high + low) * 0.5, (high - low) * 0.5 * growth
    first, last = truncate(centre - half), truncate(centre + half)
    return first, tl.where(is_finite(first) & is_finite(last), last, -1)


@triton.jit
def _source(pixel, first, last, cells, padding):
    # Whether the box covers each pixel, the two cells of the mask that it blends, and the share of the second.
    pixel = pixel.to(first.dtype)
    inside = (pixel >= first) & (pixel <= last)
    framed = tl.zeros_like(first) + (cells + 2 * padding)
    position = tl.where(inside, divide(framed, last - first + 1) * (pixel - first + 0.5) - 0.5, 0)
    position = tl.minimum(tl.maximum(position, 0.0), framed - 1)
    low, high = tl.floor(position), tl.ceil(position)
    return inside, low.to(tl.int64) - padding, high.to(tl.int64) - padding, position - low


@triton.jit
def _blend_row(line, inside, left, right, across, mask_width, stride):
    # A cell of the frame lies outside the mask, and reads as zero.
    before = tl.load(line + left * stride, inside & (left >= 0) & (left < mask_width), other=0).to(across.dtype)
    after = tl.load(line + right * stride, inside & (right >= 0) & (right < mask_width), other=0).to(across.dtype)
    return (1 - across) * before + across * after


@triton.jit
def detops_paste_masks(
    masks, masks_s0, masks_s2, masks_s3, boxes, boxes_s0, boxes_s1, images,
    mask_height, mask_width, height, width, padding, FP64: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    tiles_y, tiles_x = (height + ROWS - 1) // ROWS, (width + COLUMNS - 1) // COLUMNS
    left, top = program % tiles_x * COLUMNS, program // tiles_x % tiles_y * ROWS
    index = (program // tiles_x // tiles_y).to(tl.int64)
    y, x = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]

    zero = real("0", FP64)
    x1, y1, x2, y2 = load_corners(boxes + index * boxes_s0, boxes_s1, index >= 0, zero.dtype)
    growth = divide(zero + (mask_width + 2 * padding), mask_width)
    first_y, last_y = _covered(y1, y2, growth)
    first_x, last_x = _covered(x1, x2, growth)
    values = tl.zeros((ROWS, COLUMNS), zero.dtype)
    if (first_y < top + ROWS) & (last_y >= top) & (first_x < left + COLUMNS) & (last_x >= left):
        inside_y, above, below, down = _source(y, first_y, last_y, mask_height, padding)
        inside_x, before, after, across = _source(x, first_x, last_x, mask_width, padding)
        mask, inside = masks + index * masks_s0, inside_y & inside_x
        on_mask = inside & (above >= 0) & (above < mask_height)
        upper = _blend_row(mask + above * masks_s2, on_mask, before, after, across, mask_width, masks_s3)
        on_mask = inside & (below >= 0) & (below < mask_height)
        lower = _blend_row(mask + below * masks_s2, on_mask, before, after, across, mask_width, masks_s3)
        values = (1 - down) * upper + down * lower
    store_rounded(images + (index * height + y) * width + x, values, (y < height) & (x < width))


def paste_masks(host: Host, masks: Any, boxes: Any, height: Any, width: Any, padding: int) -> Any:
    count, _, mask_height, mask_width = host.shape(masks)
    images = host.empty([count, 1, height, width], masks.dtype)
    host.launch(
        detops_paste_masks, count * host.ceil_div(height, _ROWS) * host.ceil_div(width, _COLUMNS), writes=["images"],
        masks=masks, boxes=boxes, images=images,
        mask_height=mask_height, mask_width=mask_width, height=height, width=width, padding=padding,
        FP64=compute_dtype(masks, boxes) == torch.float64, ROWS=_ROWS, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return images
