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

from ..._core.precision import compute_dtype
from .common import divide, is_finite, load_corners, real, store_rounded, truncate
from .host import Host, Tunable

_ROWS = Tunable("paste_masks.rows", (8, 4, 16))
_COLUMNS = Tunable("paste_masks.columns", (128, 64, 256))
_WARPS = Tunable("paste_masks.warps", (4, 2, 8))


@triton.jit
def _covered(low, high, growth):
    # The first and the last pixel of the grown box. One that is not finite ends before the image begins.
    centre, half = (high + low) * 0.5, (high - low) * 0.5 * growth
    first, last = truncate(centre - half), truncate(centre + half)
    return first, tl.where(is_finite(last - first), last, -1)


@triton.jit
def _meets(first, last, start, LENGTH: tl.constexpr):
    return tl.maximum(first, start.to(first.dtype)) <= tl.minimum(last, (start + LENGTH - 1).to(first.dtype))


@triton.jit
def _source(pixel, first, last, cells, padding):
    # The two cells of the mask that each pixel blends, and the share of the second. A cell of the frame is not read.
    pixel = pixel.to(first.dtype)
    inside = (pixel >= first) & (pixel <= last)
    framed = tl.zeros_like(first) + (cells + 2 * padding)
    position = tl.where(inside, divide(framed, last - first + 1) * (pixel - first + 0.5) - 0.5, 0)
    position = tl.minimum(tl.maximum(position, 0.0), framed - 1)
    low, high = tl.floor(position).to(tl.int32) - padding, tl.ceil(position).to(tl.int32) - padding
    share = position - tl.floor(position)
    return (low, inside & (low >= 0) & (low < cells)), (high, inside & (high >= 0) & (high < cells)), share


@triton.jit
def _blend(mask, row_stride, column_stride, row, before, after, across):
    # Each cell is its index and whether to read it.
    line = mask + row[0].to(tl.int64) * row_stride
    left = tl.load(line + before[0].to(tl.int64) * column_stride, row[1] & before[1], other=0).to(across.dtype)
    right = tl.load(line + after[0].to(tl.int64) * column_stride, row[1] & after[1], other=0).to(across.dtype)
    return (1 - across) * left + across * right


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
    if _meets(first_y, last_y, top, ROWS) & _meets(first_x, last_x, left, COLUMNS):
        above, below, down = _source(y, first_y, last_y, mask_height, padding)
        before, after, across = _source(x, first_x, last_x, mask_width, padding)
        upper = _blend(masks + index * masks_s0, masks_s2, masks_s3, above, before, after, across)
        lower = _blend(masks + index * masks_s0, masks_s2, masks_s3, below, before, after, across)
        values = (1 - down) * upper + down * lower
    store_rounded(images + (index * height + y) * width + x, values, (y < height) & (x < width))


def paste_masks(host: Host, masks: Any, boxes: Any, height: Any, width: Any, padding: int) -> Any:
    count, _, mask_height, mask_width = host.shape(masks)
    images = host.empty([count, 1, height, width], masks.dtype)
    rows, columns = host.tuned(_ROWS), host.tuned(_COLUMNS)
    host.launch(
        detops_paste_masks, count * host.ceil_div(height, rows) * host.ceil_div(width, columns), writes=["images"],
        masks=masks, boxes=boxes, images=images,
        mask_height=mask_height, mask_width=mask_width, height=height, width=width, padding=padding,
        FP64=compute_dtype(masks, boxes) == torch.float64, ROWS=rows, COLUMNS=columns, warps=host.tuned(_WARPS),
    )  # fmt: skip
    return images
