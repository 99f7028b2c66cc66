"""Decides which ranked boxes survive, best first, until enough have.

A program takes a few consecutive ranks at a time. Each box searches the grid (``box_grid.py``) for its *threats*: the
better boxes of its class that overlap it too much. It is dropped as soon as one of them is kept, and kept once all are
dropped. A tile is boxes by lanes. The slots of a box's cells are laid end to end across its lanes, and each lane
remembers one threat that is still open. A box that met more searches again when those are settled.

Sharing: a box's state is one word, written once and read atomically, so nothing depends on the order of any other
memory access. Ranks are handed out by a ticket counter, and a box waits only for better ones, which some running
program therefore holds, in whatever order the device starts programs and however few fit on it. No box holds up the
others of its tile. The counter shares its word with the number of survivors, so those that a program reads with its
ticket all rank before it. If they are enough it stops, and so does the holder of every later ticket.
"""

import triton
import triton.language as tl

from .box_grid import TAKING_PART, outline_of, slots_of, threshold_in, window_of
from .common import ROWS_AXIS, load_corners, tile_axes
from .comparing import load_classes, upright_iou

_OPEN, _DROPPED, KEPT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_NO_THREAT = tl.constexpr(0x7FFFFFFF)


@triton.jit
def _in_any_lane(flags):
    return tl.max(flags.to(tl.int32), ROWS_AXIS, keep_dims=True) != 0


@triton.jit
def _largest(values):
    return tl.max(tl.max(values.to(tl.int32), ROWS_AXIS), 0)


@triton.jit
def _state_of(states, rank, wanted):
    return tl.where(wanted, tl.atomic_add(states + rank, 0, wanted, sem="relaxed"), _DROPPED)


@triton.jit
def _range_at(position, ends, LANES: tl.constexpr):
    # The first lane whose end lies beyond the position, by bisection.
    lane = tl.zeros_like(ends)
    for halvings in tl.static_range(1, 8):
        if LANES >> halvings:
            is_past = tl.gather(ends, lane + ((LANES >> halvings) - 1), ROWS_AXIS) <= position
            lane = tl.where(is_past, lane + (LANES >> halvings), lane)
    return lane


@triton.jit
def _search(
    searches, box, label, rank, lane, threshold, bounds, summary, slot_boxes, slot_boxes_s0, slot_ranks, slot_classes,
    states, total, CELLS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    # Whether a kept box suppresses each box, the open threat of each lane, and whether there were more.
    goes_on, outline = outline_of(box, searches, threshold)
    window, cells = window_of(outline, threshold, summary, CELLS)
    threats = tl.zeros_like(rank + lane) + _NO_THREAT
    is_beaten, has_more = tl.zeros_like(goes_on), tl.zeros_like(threats) != 0
    cell = lane
    while _largest(goes_on) != 0:
        start, end = slots_of(cell, goes_on & (cell < cells), window, outline, label, rank, bounds, total, CELLS)
        ends, length = tl.cumsum(end - start, ROWS_AXIS), tl.sum(end - start, ROWS_AXIS, keep_dims=True)
        done = tl.zeros((), tl.int32)
        while _largest(tl.where(is_beaten, 0, length)) > done:
            position = done + lane
            is_read = ~is_beaten & (position < length)
            slot = position + tl.gather(end - ends, _range_at(position, ends, LANES), ROWS_AXIS)
            other = tl.load(slot_ranks + slot, is_read, other=_NO_THREAT)
            iou = upright_iou(load_corners(slot_boxes + slot, slot_boxes_s0, is_read, threshold.dtype), box)
            is_threat = (other < rank) & (iou > threshold)
            if slot_classes is not None:
                is_threat &= tl.load(slot_classes + slot, is_read, other=0) == label
            state = _state_of(states, other, is_threat)
            is_beaten |= _in_any_lane(state == KEPT)
            has_more |= (state == _OPEN) & (threats != _NO_THREAT)
            threats = tl.where(state == _OPEN, tl.minimum(threats, other), threats)  # The best is the likeliest kept.
            done += LANES
        goes_on &= ~is_beaten & (tl.max(cell, ROWS_AXIS, keep_dims=True) + 1 < cells)
        cell += LANES
    return is_beaten, threats, _in_any_lane(has_more)


@triton.jit
def detops_nms_suppress(
    boxes, boxes_s0, boxes_s1, classes, classes_s0, iou_threshold, order, bounds, summary,
    slot_boxes, slot_boxes_s0, slot_ranks, slot_classes, progress, states, tallies, total, capacity, span,
    IOU_THRESHOLD: tl.constexpr, CELLS: tl.constexpr, BOXES: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    threshold = threshold_in(slot_boxes.dtype.element_ty, iou_threshold, IOU_THRESHOLD)
    taking_part = tl.load(summary + TAKING_PART)
    place, lane = tile_axes(BOXES, LANES)
    word = tl.atomic_add(progress, 1, sem="relaxed")
    while tl.minimum(taking_part - (word & 0x7FFFFFFF) * BOXES, capacity - (word >> 32)) > 0:
        first = word.to(tl.int32) * BOXES
        rank = first + place
        is_open = rank < taking_part
        row = tl.load(order + rank, is_open, other=0)
        box = load_corners(boxes + row * boxes_s0, boxes_s1, is_open, threshold.dtype)
        label = load_classes(classes, classes_s0, row, is_open)

        threats = tl.zeros_like(rank + lane) + _NO_THREAT
        searches, has_more, is_beaten = is_open, tl.zeros_like(is_open), tl.zeros_like(is_open)
        kept = tl.zeros_like(rank)
        next_step = tl.full((), 2, tl.int32)  # 2 to search, 1 to look at the threats again, 0 when all are settled.
        while next_step != 0:
            if next_step == 2:
                found_kept, found, found_more = _search(
                    searches, box, label, rank, lane, threshold, bounds, summary,
                    slot_boxes, slot_boxes_s0, slot_ranks, slot_classes, states, total, CELLS, LANES,
                )  # fmt: skip
                is_beaten |= found_kept
                threats, has_more = tl.minimum(threats, found), tl.where(searches, found_more, has_more)
            state = _state_of(states, threats, ~is_beaten & (threats != _NO_THREAT))
            is_beaten |= _in_any_lane(state == KEPT)
            threats = tl.where(state == _OPEN, threats, _NO_THREAT)
            is_clear = is_open & ~is_beaten & ~_in_any_lane(state == _OPEN)
            searches, is_kept = is_clear & has_more, is_clear & ~has_more
            is_settled = is_kept | (is_open & is_beaten)
            tl.atomic_max(states + rank, tl.where(is_kept, KEPT, _DROPPED), is_settled, sem="relaxed")
            kept += is_kept.to(tl.int32)
            is_open &= ~is_settled
            next_step = _largest(is_open.to(tl.int32) + searches.to(tl.int32))

        survivors = tl.sum(tl.sum(kept, ROWS_AXIS), 0)
        tl.atomic_add(tallies + first // span, survivors, sem="relaxed")
        news = survivors.to(tl.int64) << 32
        word = tl.atomic_add(progress, news + 1, sem="relaxed") + news
