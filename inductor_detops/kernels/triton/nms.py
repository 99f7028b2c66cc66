"""Greedy non-maximum suppression in three launches, with classes resolved on the device and memory linear in the count.

1. ``rank``: a program takes 16 boxes and counts the boxes that precede each, which sorts them twice over: by score
   (a box's *rank*) and by class, then score (its *slot*). It reads every score and class, and writes 28 bytes a box.
2. ``suppress``: a program takes the 32 boxes of one block of slots. It reads the earlier blocks of their classes, 512
   bytes each, drops the boxes that a survivor there overlaps, and then settles its own boxes among themselves.
3. ``compact``: a program takes 1,024 ranks, reads all ranks to count the survivors before its own, and lists them.

Exactness: the IoU is the reference's expression, in its order and precision, with no fused or approximate operation.

Sharing: ranks and slots are permutations, so no two programs store to one address. ``suppress`` alone reads what
another program of the same launch wrote. A block's survivors and the flag that announces them are one 64-bit word,
written once and read atomically, so nothing depends on the order of any other memory access. A program takes its block
from a ticket counter and waits only for lower tickets, whose holders are therefore running or done, in whatever order
the device starts programs and however few fit on it. This is the protocol of Inductor's own split scan.
"""

import ctypes
import struct
from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import divide, load_corners, real
from .host import Host

RANK_BLOCK, RANK_SCAN = 16, 64
SUPPRESS_BLOCK = 32  # At most the 32 bits under the flag.
COMPACT_BLOCK = 1024


@triton.jit
def _ascending_key(value):
    # Integers in the order of torch.sort: the two zeros are equal, and every NaN is one value above infinity.
    if value.dtype == tl.float64:
        bits = value.to(tl.int64, bitcast=True)
        key = tl.where(value != value, 0x7FFFFFFFFFFFFFFF, tl.where(bits < 0, -(bits & 0x7FFFFFFFFFFFFFFF), bits))
    elif value.dtype.is_floating():
        value = value.to(tl.float32)
        bits = value.to(tl.int32, bitcast=True)
        key = tl.where(value != value, 0x7FFFFFFF, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    else:
        key = value.to(tl.int64)
    return key


@triton.jit
def detops_nms_rank(
    boxes, boxes_s0, boxes_s1, scores, scores_s0, classes, classes_s0, candidates, candidates_s0,
    slot_boxes, slot_rank, slot_rival, ranked, words, total,
    SCORE_THRESHOLD: tl.constexpr, BLOCK: tl.constexpr, SCAN: tl.constexpr, PER_WORD: tl.constexpr,
):  # fmt: skip
    box = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    listed = box < total
    score = tl.load(scores + box * scores_s0, listed, other=0)
    key = _ascending_key(score)[:, None]
    if classes is not None:
        label = _ascending_key(tl.load(classes + box * classes_s0, listed, other=0))[:, None]

    better = tl.zeros((BLOCK, SCAN), tl.int32)
    better_in_class = tl.zeros((BLOCK, SCAN), tl.int32)
    in_lower_class = tl.zeros((BLOCK, SCAN), tl.int32)
    for start in range(0, total, SCAN):
        other = start + tl.arange(0, SCAN)[None, :].to(tl.int64)
        present = other < total
        other_key = _ascending_key(tl.load(scores + other * scores_s0, present, other=0))
        precedes = present & ((other_key > key) | ((other_key == key) & (other < box[:, None])))
        better += precedes.to(tl.int32)
        if classes is not None:
            other_label = _ascending_key(tl.load(classes + other * classes_s0, present, other=0))
            better_in_class += (precedes & (other_label == label)).to(tl.int32)
            in_lower_class += (present & (other_label < label)).to(tl.int32)
    rank = tl.sum(better, 1)
    class_start = tl.sum(in_lower_class, 1)

    takes_part = listed
    if candidates is not None:
        takes_part &= tl.load(candidates + box * candidates_s0, listed, other=0) != 0
    if SCORE_THRESHOLD is not None:
        floor = real(SCORE_THRESHOLD, scores.dtype.element_ty == tl.float64)
        takes_part &= score.to(floor.dtype) > floor
    slot = rank if classes is None else class_start + tl.sum(better_in_class, 1)

    # A NaN corner makes every IoU of a box NaN, which passes no threshold.
    x1, y1, x2, y2 = load_corners(boxes + box * boxes_s0, boxes_s1, listed, slot_boxes.dtype.element_ty)
    corners = slot_boxes + slot.to(tl.int64) * 4
    tl.store(corners, tl.where(takes_part, x1, float("nan")), listed)
    tl.store(corners + 1, y1, listed)
    tl.store(corners + 2, x2, listed)
    tl.store(corners + 3, y2, listed)
    tl.store(slot_rank + slot, rank, listed)
    tl.store(slot_rival + slot, tl.where(takes_part, class_start, slot), listed)  # the first that may suppress it
    tl.store(ranked + rank, tl.where(takes_part, box, -1).to(tl.int32), listed)
    # Word 0 is the ticket counter of the next launch, and the others are its blocks'.
    tl.store(words + box, 0, box == 0)
    tl.store(words + 1 + box // PER_WORD, 0, listed & (box % PER_WORD == 0))


@triton.jit
def _threats(slot_boxes, block, slot, rival, x1, y1, x2, y2, threshold, total, BLOCK: tl.constexpr):
    # For each of the given boxes, one bit for each box of `block` that suppresses it if that one survives.
    lane = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    other = block * BLOCK + lane
    better = load_corners(slot_boxes + other * 4, 1, other < total, x1.dtype)
    iou = upright_iou(better, (x1[:, None], y1[:, None], x2[:, None], y2[:, None]))
    suppresses = (iou > threshold) & (other >= rival[:, None]) & (other < slot[:, None])
    return tl.sum(suppresses.to(tl.int64) << lane, 1)


@triton.jit
def load_threshold(pointer, FP64: tl.constexpr):
    # As `largest_not_above`.
    threshold = tl.load(pointer)
    if not FP64:
        nearest = threshold.to(tl.float32)
        bits = nearest.to(tl.int32, bitcast=True)
        below = (bits + tl.where(bits < 0, 1, -1)).to(tl.float32, bitcast=True)
        threshold = tl.where(nearest.to(tl.float64) > threshold, below, nearest)
    return threshold


@triton.jit
def take_ticket(words):
    # The remainder keeps a launch in bounds when a profiler repeats it on the same buffers.
    return tl.atomic_add(words, 1, sem="relaxed") % tl.num_programs(0)


@triton.jit
def spared_by_block(words, earlier, alive, threats):
    if tl.max((alive & (threats != 0)).to(tl.int32), 0) > 0:
        word = tl.atomic_add(words + 1 + earlier, 0, sem="relaxed")
        while word == 0:
            word = tl.atomic_add(words + 1 + earlier, 0, sem="relaxed")
        alive &= (threats & word) == 0
    return alive


@triton.jit
def settle_block(words, block, alive, threats, lane):
    # Only earlier boxes suppress, so each round makes at least one more box final.
    survivors = tl.sum(alive.to(tl.int64) << lane, 0)
    before = tl.full((), -1, tl.int64)
    while survivors != before:
        before = survivors
        survivors = tl.sum((alive & ((threats & before) == 0)).to(tl.int64) << lane, 0)
    tl.atomic_xchg(words + 1 + block, survivors | (tl.full((), 1, tl.int64) << 32), sem="relaxed")
    return survivors


@triton.jit
def load_classes(classes, stride, index, mask):
    # As integers that are equal just if the classes are.
    if classes is None:
        return tl.zeros_like(index)
    else:
        return _ascending_key(tl.load(classes + index * stride, mask, other=0))


@triton.jit
def upright_iou(a, b):
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    both = width * tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    return divide(both, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - both)


@triton.jit
def detops_nms_suppress(
    slot_boxes, slot_rank, slot_rival, ranked, words, iou_threshold, total,
    IOU_THRESHOLD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if iou_threshold is None:
        threshold = real(IOU_THRESHOLD, slot_boxes.dtype.element_ty == tl.float64)
    else:
        threshold = load_threshold(iou_threshold, slot_boxes.dtype.element_ty == tl.float64)
    block = take_ticket(words)
    lane = tl.arange(0, BLOCK).to(tl.int64)
    slot = block * BLOCK + lane
    listed = slot < total
    x1, y1, x2, y2 = load_corners(slot_boxes + slot * 4, 1, listed, threshold.dtype)
    rival = tl.where(listed, tl.load(slot_rival + slot, listed, other=0), slot)
    # Every IoU is computed before the wait that needs it, so that little work lies on the chain of waits.
    own_threats = _threats(slot_boxes, block, slot, rival, x1, y1, x2, y2, threshold, total, BLOCK)

    alive = listed
    for earlier in range(tl.min(rival, 0) // BLOCK, block):
        threats = _threats(slot_boxes, earlier, slot, rival, x1, y1, x2, y2, threshold, total, BLOCK)
        alive = spared_by_block(words, earlier, alive, threats)
    survivors = settle_block(words, block, alive, own_threats, lane)

    dropped = listed & (((survivors >> lane) & 1) == 0)
    tl.store(ranked + tl.load(slot_rank + slot, listed, other=0), -1, dropped)


@triton.jit
def detops_nms_compact(ranked, keep, count, total, capacity, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK).to(tl.int64)
    first = tl.program_id(0).to(tl.int64) * BLOCK
    anywhere = tl.zeros((BLOCK,), tl.int32)
    ahead = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, total, BLOCK):
        survives = tl.load(ranked + start + lane, start + lane < total, other=-1) >= 0
        anywhere += survives.to(tl.int32)
        ahead += (survives & (start + lane < first)).to(tl.int32)
    found = tl.minimum(tl.sum(anywhere, 0).to(tl.int64), capacity)

    box = tl.load(ranked + first + lane, first + lane < total, other=-1)
    place = tl.sum(ahead, 0) + tl.cumsum((box >= 0).to(tl.int32), 0) - 1
    tl.store(keep + place, box.to(tl.int64), (box >= 0) & (place < capacity))
    for start in range(found + first, capacity, tl.num_programs(0).to(tl.int64) * BLOCK):
        tl.store(keep + start + lane, -1, start + lane < capacity)
    tl.store(count, found, first == 0)


def largest_not_above(threshold: float, dtype: torch.dtype) -> float:
    """The reference compares an IoU with a double. No value of ``dtype`` lies between this and that double."""
    if dtype == torch.float64:
        return threshold
    nearest = ctypes.c_float(threshold).value
    if not nearest > threshold:
        return nearest
    (bits,) = struct.unpack("I", struct.pack("f", nearest))
    return struct.unpack("f", struct.pack("I", bits + 1 if bits >> 31 else bits - 1))[0]


def _suppress(
    host: Host, boxes: Any, scores: Any, iou_threshold: Any, capacity: Any, score_threshold: Any, classes: Any,
    candidates: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    total, dtype = host.shape(boxes)[0], compute_dtype(boxes, scores)
    blocks = host.ceil_div(total, SUPPRESS_BLOCK)
    work = {name: host.empty([total], torch.int32) for name in ("slot_rank", "slot_rival", "ranked")}
    work |= {"slot_boxes": host.empty([total, 4], dtype), "words": host.empty([blocks + 1], torch.int64)}
    host.launch(
        detops_nms_rank, host.ceil_div(total, RANK_BLOCK), writes=list(work),
        boxes=boxes, scores=scores, classes=classes, candidates=candidates, total=total, **work,
        SCORE_THRESHOLD=None if score_threshold is None else float(score_threshold),
        BLOCK=RANK_BLOCK, SCAN=RANK_SCAN, PER_WORD=SUPPRESS_BLOCK,
    )  # fmt: skip
    is_tensor = hasattr(iou_threshold, "dtype")
    host.launch(
        detops_nms_suppress, blocks, writes=["ranked", "words"], total=total, **work,
        iou_threshold=iou_threshold if is_tensor else None,
        IOU_THRESHOLD=None if is_tensor else largest_not_above(float(iou_threshold), dtype), BLOCK=SUPPRESS_BLOCK,
    )  # fmt: skip
    return list_survivors(host, work["ranked"], capacity)


def list_survivors(host: Host, ranked: Any, capacity: Any) -> tuple[Any, Any]:
    """The entries of ``ranked`` that are not -1, cut or padded to ``capacity``, and how many were listed."""
    (total,) = host.shape(ranked)
    keep, count = host.empty([capacity], torch.int64), host.empty([1], torch.int64)
    host.launch(
        detops_nms_compact, host.floor_div(total, COMPACT_BLOCK) + 1, writes=["keep", "count"],
        ranked=ranked, keep=keep, count=count, total=total, capacity=capacity, BLOCK=COMPACT_BLOCK,
    )  # fmt: skip
    return keep, count


def batched_nms(host: Host, boxes: Any, scores: Any, classes: Any, iou_threshold: Any) -> Any:
    capacity = host.rows_read(host.shape(boxes)[0])
    return host.first_rows(*_suppress(host, boxes, scores, iou_threshold, capacity, None, classes))


def tunable_nms(host: Host, boxes: Any, scores: Any, classes: Any, iou_threshold: Any) -> Any:
    return batched_nms(host, boxes, scores, classes, host.cast(iou_threshold, torch.float64))


def nms(host: Host, boxes: Any, scores: Any, iou_threshold: float) -> Any:
    return batched_nms(host, boxes, scores, None, iou_threshold)


def nms_padded(host: Host, *args: Any) -> tuple[Any, Any]:
    keep, count = _suppress(host, *args)
    return keep, host.call(torch.ops.aten.reshape.default, count, [])


def masked_nms(
    host: Host, boxes: Any, scores: Any, classes: Any, iou_threshold: Any, candidates: Any, output_size: Any
) -> tuple[Any, Any]:
    return nms_padded(
        host, boxes, scores, host.cast(iou_threshold, torch.float64), output_size, None, classes, candidates
    )
