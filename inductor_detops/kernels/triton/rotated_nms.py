"""Greedy non-maximum suppression of ranked rotated boxes. A program takes 32 boxes, and meets each earlier block.

Sharing: a block's survivors and the flag that announces them are one 64-bit word, written once and read atomically, so
nothing depends on the order of any other memory access. A program takes its block from a ticket counter and waits only
for lower tickets, whose holders are therefore running or done, in whatever order the device starts programs and however
few fit on it. This is the protocol of Inductor's own split scan.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import real
from .comparing import largest_not_above, load_classes
from .host import Host
from .rotated_iou import iou_of, load_rotated

_BLOCK = 32  # At most the 32 bits under the flag.
_SCAN = 8  # A whole block of pairs does not fit in the registers.


@triton.jit
def _take_ticket(words):
    # The remainder keeps a launch in bounds when a profiler repeats it on the same buffers.
    return tl.atomic_add(words, 1, sem="relaxed") % tl.num_programs(0)


@triton.jit
def _spared_by_block(words, earlier, alive, threats):
    if tl.max((alive & (threats != 0)).to(tl.int32), 0) > 0:
        word = tl.atomic_add(words + 1 + earlier, 0, sem="relaxed")
        while word == 0:
            word = tl.atomic_add(words + 1 + earlier, 0, sem="relaxed")
        alive &= (threats & word) == 0
    return alive


@triton.jit
def _settle_block(words, block, alive, threats, lane):
    # Only earlier boxes suppress, so each round makes at least one more box final.
    survivors = tl.sum(alive.to(tl.int64) << lane, 0)
    before = tl.full((), -1, tl.int64)
    while survivors != before:
        before = survivors
        survivors = tl.sum((alive & ((threats & before) == 0)).to(tl.int64) << lane, 0)
    tl.atomic_xchg(words + 1 + block, survivors | (tl.full((), 1, tl.int64) << 32), sem="relaxed")
    return survivors


@triton.jit
def detops_nms_rotated(
    boxes, boxes_s0, boxes_s1, classes, classes_s0, words, kept, total,
    IOU_THRESHOLD: tl.constexpr, FP64: tl.constexpr, BLOCK: tl.constexpr, SCAN: tl.constexpr,
):  # fmt: skip
    threshold, block, lane = real(IOU_THRESHOLD, FP64), _take_ticket(words), tl.arange(0, BLOCK).to(tl.int64)
    rank = (block * BLOCK + lane)[:, None]
    own = load_rotated(boxes + rank * boxes_s0, boxes_s1, rank < total, threshold.dtype)
    label = load_classes(classes, classes_s0, rank, rank < total)
    alive, threats = block * BLOCK + lane < total, tl.zeros_like(lane)
    for earlier in range(block + 1):
        threats = tl.zeros_like(lane)
        for start in range(0, BLOCK, SCAN):
            bit = start + tl.arange(0, SCAN)[None, :].to(tl.int64)
            other = earlier * BLOCK + bit
            better = load_rotated(boxes + other * boxes_s0, boxes_s1, other < total, threshold.dtype)
            meets = (other < rank) & (load_classes(classes, classes_s0, other, other < total) == label)
            threats += tl.sum((meets & (iou_of(better, own) > threshold)).to(tl.int64) << bit, 1)
        if earlier < block:
            alive = _spared_by_block(words, earlier, alive, threats)
    survivors = _settle_block(words, block, alive, threats, lane)
    tl.store(kept + block * BLOCK + lane, ((survivors >> lane) & 1) != 0, block * BLOCK + lane < total)


def nms_rotated_mask(host: Host, boxes: Any, classes: Any, iou_threshold: float) -> Any:
    total, dtype = host.shape(boxes)[0], compute_dtype(boxes)
    blocks, kept = host.ceil_div(total, _BLOCK), host.empty([total], torch.bool)
    host.launch(
        detops_nms_rotated, blocks, writes=["words", "kept"],
        boxes=boxes, classes=classes, words=host.zeros([blocks + 1], torch.int64), kept=kept, total=total,
        IOU_THRESHOLD=largest_not_above(float(iou_threshold), dtype), FP64=dtype == torch.float64,
        BLOCK=_BLOCK, SCAN=_SCAN,
    )  # fmt: skip
    return kept
