"""Greedy non-maximum suppression, with classes resolved on the device and memory linear in the count.

1. ``key`` turns each score into an integer, and clears the counters of the later steps.
2. ATen's stable sort ranks the rows. Those that take no part come last, and their boxes are never read.
3. Three launches file the ranked boxes by class, size and place (``box_grid.py``).
4. ``suppress`` decides them against their neighbours, best first, until the result is full (``survivors.py``). It
   tallies the survivors of each *span* of ranks.
5. ``list``: a program adds up the tallies before its span, and writes the rows of the survivors in it.

Only step 4 reads what another program of the same launch wrote.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .box_grid import BUCKET_WORDS, SUMMARY_WORDS, file_boxes
from .common import real
from .comparing import ascending_key, largest_not_above, last_key
from .host import Host, Tunable
from .survivors import KEPT, detops_nms_suppress

ROW_BLOCK = Tunable("nms.row_block", (1024, 256, 2048))  # A multiple of every number of boxes.
BOXES = Tunable("nms.boxes", (16, 8, 4))
LANES = Tunable("nms.lanes", (32, 64, 16))
WARPS = Tunable("nms.warps", (4, 8))
PROGRAMS = Tunable("nms.programs", (1024, 256, 512, 4096))

aten = torch.ops.aten


@triton.jit
def detops_nms_key(
    scores, scores_s0, candidates, candidates_s0, keys, counts, summary, progress, states, tallies, total,
    SCORE_THRESHOLD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * BLOCK
    row = first + tl.arange(0, BLOCK)
    listed = row < total
    score, takes_part = tl.load(scores + row * scores_s0, listed, other=0), listed
    if candidates is not None:
        takes_part &= tl.load(candidates + row * candidates_s0, listed, other=0) != 0
    if SCORE_THRESHOLD is not None:
        floor = real(SCORE_THRESHOLD, scores.dtype.element_ty == tl.float64)
        takes_part &= score.to(floor.dtype) > floor
    tl.store(keys + row, tl.where(takes_part, -ascending_key(score), last_key(keys.dtype.element_ty)), listed)

    word = first * BUCKET_WORDS + tl.arange(0, BLOCK * BUCKET_WORDS)
    tl.store(counts + word, 0, word // BUCKET_WORDS < total)
    tl.store(states + row, 0, listed)
    tl.store(summary + row, 0, row < SUMMARY_WORDS)
    tl.store(progress + row, 0, row == 0)
    tl.store(tallies + row, 0, row < BLOCK)


@triton.jit
def detops_nms_list(order, states, tallies, keep, count, total, capacity, span, BLOCK: tl.constexpr):
    part, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    tally = tl.load(tallies + lane).to(tl.int64)
    found = tl.minimum(tl.sum(tally, 0), capacity)
    ahead, through = tl.sum(tl.where(lane < part, tally, 0), 0), tl.sum(tl.where(lane <= part, tally, 0), 0)
    rank = part * span + lane
    while ahead < tl.minimum(through, found):
        survives = tl.load(states + rank, rank < total, other=0) == KEPT
        place = ahead + tl.cumsum(survives.to(tl.int32), 0) - 1
        tl.store(keep + place, tl.load(order + rank, survives, other=0), survives & (place < capacity))
        ahead += tl.sum(survives.to(tl.int32), 0)
        rank += BLOCK
    for start in range(found + part * BLOCK, capacity, tl.num_programs(0).to(tl.int64) * BLOCK):
        tl.store(keep + start + lane, -1, start + lane < capacity)
    tl.store(count, found, part == 0)


def _rank_and_file(
    host: Host, given: dict[str, Any], taking_part: dict[str, Any], cleared: dict[str, Any], dtype: torch.dtype
) -> dict[str, Any]:
    """``given`` with the order of the rows and their grid. What only these steps need is freed on return."""
    total, block = given["total"], host.tuned(ROW_BLOCK)
    keys = host.empty([total], torch.int64 if compute_dtype(taking_part["scores"]) == torch.float64 else torch.int32)
    counts, summary = (
        host.empty([total, BUCKET_WORDS.value], torch.int32),
        host.empty([SUMMARY_WORDS.value], torch.int32),
    )
    host.launch(
        detops_nms_key, host.floor_div(total, block) + 1, writes=["keys", "counts", "summary", *cleared],
        **taking_part, **cleared, keys=keys, counts=counts, summary=summary, total=total, BLOCK=block,
    )  # fmt: skip
    keys, order = host.call(aten.sort.stable, keys, stable=True)
    ranked = {**given, "order": host.contiguous(order), "summary": summary}
    return ranked | file_boxes(host, ranked, host.contiguous(keys), counts, dtype)


def _suppress(
    host: Host, boxes: Any, scores: Any, classes: Any, iou_threshold: Any, capacity: Any,
    score_threshold: float | None = None, candidates: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    total, dtype, block = host.shape(boxes)[0], compute_dtype(boxes, scores), host.tuned(ROW_BLOCK)
    given = {"boxes": boxes, "classes": classes, "total": total, "iou_threshold": None, "IOU_THRESHOLD": None}
    if hasattr(iou_threshold, "dtype"):
        given["iou_threshold"] = host.cast(iou_threshold, torch.float64)
    else:
        given["IOU_THRESHOLD"] = largest_not_above(float(iou_threshold), dtype)
    floor = None if score_threshold is None else float(score_threshold)
    taking_part = {"scores": scores, "candidates": candidates, "SCORE_THRESHOLD": floor}
    decided = {"states": host.empty([total], torch.int32), "tallies": host.empty([block], torch.int32)}
    cleared = {**decided, "progress": host.empty([1], torch.int64)}
    filed = _rank_and_file(host, given, taking_part, cleared, dtype)

    span = (host.floor_div(total, block * block) + 1) * block  # So that one block holds the tallies.
    programs = host.minimum(host.ceil_div(total, host.tuned(BOXES)), host.tuned(PROGRAMS))
    host.launch(
        detops_nms_suppress, programs, writes=list(cleared), warps=host.tuned(WARPS),
        **filed, **cleared, capacity=capacity, span=span, BOXES=host.tuned(BOXES), LANES=host.tuned(LANES),
    )  # fmt: skip
    keep, count = host.empty([capacity], torch.int64), host.empty([1], torch.int64)
    host.launch(
        detops_nms_list, host.floor_div(total, span) + 1, writes=["keep", "count"],
        **decided, order=filed["order"], keep=keep, count=count, total=total, capacity=capacity, span=span, BLOCK=block,
    )  # fmt: skip
    return keep, count


def batched_nms(host: Host, boxes: Any, scores: Any, classes: Any, iou_threshold: Any) -> Any:
    capacity = host.rows_read(host.shape(boxes)[0])
    return host.first_rows(*_suppress(host, boxes, scores, classes, iou_threshold, capacity))


tunable_nms = batched_nms


def nms(host: Host, boxes: Any, scores: Any, iou_threshold: float) -> Any:
    return batched_nms(host, boxes, scores, None, iou_threshold)


def nms_padded(
    host: Host, boxes: Any, scores: Any, iou_threshold: float, output_size: Any, score_threshold: Any, classes: Any
) -> tuple[Any, Any]:
    keep, count = _suppress(host, boxes, scores, classes, iou_threshold, output_size, score_threshold)
    return keep, host.call(aten.reshape.default, count, [])


def masked_nms(
    host: Host, boxes: Any, scores: Any, classes: Any, iou_threshold: Any, candidates: Any, output_size: Any
) -> tuple[Any, Any]:
    keep, count = _suppress(host, boxes, scores, classes, iou_threshold, output_size, candidates=candidates)
    return keep, host.call(aten.reshape.default, count, [])
