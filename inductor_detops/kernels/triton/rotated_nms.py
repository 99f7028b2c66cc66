"""Greedy non-maximum suppression of ranked rotated boxes. A program takes 32 boxes, and meets each earlier block.

Sharing: the protocol of ``suppress`` in ``nms.py``.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import real
from .host import Host
from .nms import SUPPRESS_BLOCK, largest_not_above, load_classes, settle_block, spared_by_block, take_ticket
from .rotated_iou import iou_of, load_rotated

_SCAN = 8  # A whole block of pairs does not fit in the registers.


@triton.jit
def detops_nms_rotated(
    boxes, boxes_s0, boxes_s1, classes, classes_s0, words, kept, total,
    IOU_THRESHOLD: tl.constexpr, FP64: tl.constexpr, BLOCK: tl.constexpr, SCAN: tl.constexpr,
):  # fmt: skip
    threshold, block, lane = real(IOU_THRESHOLD, FP64), take_ticket(words), tl.arange(0, BLOCK).to(tl.int64)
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
            alive = spared_by_block(words, earlier, alive, threats)
    survivors = settle_block(words, block, alive, threats, lane)
    tl.store(kept + block * BLOCK + lane, ((survivors >> lane) & 1) != 0, block * BLOCK + lane < total)


def nms_rotated_mask(host: Host, boxes: Any, classes: Any, iou_threshold: float) -> Any:
    total, dtype = host.shape(boxes)[0], compute_dtype(boxes)
    blocks, kept = host.ceil_div(total, SUPPRESS_BLOCK), host.empty([total], torch.bool)
    host.launch(
        detops_nms_rotated, blocks, writes=["words", "kept"],
        boxes=boxes, classes=classes, words=host.zeros([blocks + 1], torch.int64), kept=kept, total=total,
        IOU_THRESHOLD=largest_not_above(float(iou_threshold), dtype), FP64=dtype == torch.float64,
        BLOCK=SUPPRESS_BLOCK, SCAN=_SCAN,
    )  # fmt: skip
    return kept
