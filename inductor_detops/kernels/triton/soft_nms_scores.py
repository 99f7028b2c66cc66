"""Soft-NMS. Each pick hangs on the last, so one program does it all: a pass decays every score, and finds the best.

Sharing: a pass reads one half of ``current`` and writes the other, with a barrier between passes.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import divide, load_corners, real, store_rounded
from .comparing import largest_not_above, load_classes, upright_iou
from .host import Host

_BLOCK = 1024


@triton.jit
def detops_soft_nms(
    boxes, boxes_s0, boxes_s1, scores, scores_s0, classes, classes_s0, current, picked, total,
    GAUSSIAN: tl.constexpr, IOU_THRESHOLD: tl.constexpr, SIGMA: tl.constexpr, MIN_SCORE: tl.constexpr,
    FP64: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    threshold, sigma, least = real(IOU_THRESHOLD, FP64), real(SIGMA, FP64), real(MIN_SCORE, FP64)
    lane = tl.arange(0, BLOCK).to(tl.int64)
    for start in range(0, total, BLOCK):
        index = start + lane
        tl.store(current + index, tl.load(scores + index * scores_s0, index < total).to(least.dtype), index < total)
        store_rounded(picked + index, tl.full((BLOCK,), float("-inf"), least.dtype), index < total)

    # The first pass has no pick, and only finds one.
    best, score, source = tl.full((), -1, tl.int64), tl.zeros_like(least) + least, tl.full((), 0, tl.int64)
    while score >= least:
        tl.debug_barrier()
        store_rounded(picked + best, score, best >= 0)
        box = load_corners(boxes + best * boxes_s0, boxes_s1, best >= 0, least.dtype)
        label = load_classes(classes, classes_s0, best, best >= 0)
        top, top_index = tl.full((BLOCK,), -1, least.dtype), tl.zeros_like(lane)
        for start in range(0, total, BLOCK):
            index = start + lane
            value = tl.load(current + source + index, index < total, other=-1)
            pending = (value >= least) & (index != best)
            iou = upright_iou(box, load_corners(boxes + index * boxes_s0, boxes_s1, pending, least.dtype))
            meets = (best >= 0) & (load_classes(classes, classes_s0, index, pending) == label)
            iou = tl.where(meets & (iou > threshold), iou, 0)
            value = tl.where(pending, value * (tl.exp(divide(-iou * iou, sigma)) if GAUSSIAN else 1 - iou), -1)
            tl.store(current + (total - source) + index, value, index < total)
            top, top_index = tl.where(value > top, value, top), tl.where(value > top, index, top_index)
        score, source = tl.max(top, 0), total - source
        best = tl.min(tl.where(top == score, top_index, total), 0)


def soft_nms_scores(host: Host, boxes: Any, scores: Any, classes: Any, gaussian: bool, *options: float) -> Any:
    (total,), dtype = host.shape(scores), compute_dtype(boxes, scores)
    iou_threshold, sigma, min_score = map(float, options)
    picked = host.empty([total], scores.dtype)
    host.launch(
        detops_soft_nms, 0 if total == 0 else 1, writes=["current", "picked"],
        boxes=boxes, scores=scores, classes=classes, current=host.empty([2, total], dtype), picked=picked, total=total,
        GAUSSIAN=bool(gaussian), IOU_THRESHOLD=0.0 if gaussian else largest_not_above(iou_threshold, dtype),
        SIGMA=sigma, MIN_SCORE=min_score, FP64=dtype == torch.float64, BLOCK=_BLOCK,
    )  # fmt: skip
    return picked
