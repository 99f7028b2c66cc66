"""How many pixels each two masks share, as a product of 8-bit matrices. A program writes one tile of pairs.

Sharing: none.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .host import Host, Tunable

_BLOCK = Tunable("mask_intersections.block", (32, 16, 64))
_DEPTH = Tunable("mask_intersections.depth", (64, 128, 256))
_WARPS = Tunable("mask_intersections.warps", (4, 2, 8))


@triton.jit
def detops_mask_intersections(
    masks, masks_s0, masks_s1, shared, count, pixels, BLOCK: tl.constexpr, DEPTH: tl.constexpr
):
    program, tiles = tl.program_id(0).to(tl.int64), (count + BLOCK - 1) // BLOCK
    row = program // tiles * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = program % tiles * BLOCK + tl.arange(0, BLOCK)[None, :]
    both = tl.zeros((BLOCK, BLOCK), tl.int32)
    for start in range(0, pixels, DEPTH):
        pixel = start + tl.arange(0, DEPTH).to(tl.int64)
        across, down = pixel[None, :], pixel[:, None]
        first = tl.load(masks + row * masks_s0 + across * masks_s1, (row < count) & (across < pixels), other=0)
        second = tl.load(masks + column * masks_s0 + down * masks_s1, (column < count) & (down < pixels), other=0)
        both = tl.dot(first.to(tl.int8), second.to(tl.int8), both, out_dtype=tl.int32)
    tl.store(shared + row * count + column, both.to(tl.int64), (row < count) & (column < count))


def mask_intersections(host: Host, masks: Any) -> Any:
    (count, pixels), block = host.shape(masks), host.tuned(_BLOCK)
    shared, tiles = host.empty([count, count], torch.int64), host.ceil_div(count, block)
    host.launch(
        detops_mask_intersections, tiles * tiles, writes=["shared"], warps=host.tuned(_WARPS),
        masks=masks, shared=shared, count=count, pixels=pixels, BLOCK=block, DEPTH=host.tuned(_DEPTH),
    )  # fmt: skip
    return shared
