"""Hashed grids over ranked boxes, in which a box finds each one whose IoU with it can be above a threshold t.

A box's *level* is the exponent of its longer side. Each class has an endless grid for each level, with cells in
proportion, and a box is filed once, in the cell of its centre. Cells are hashed into as many buckets as there are rows.
A bucket holds three *tiers* of ranks, so that the best boxes need not read the many worse ones. Filing is a counting
sort: ``count`` sizes the tiers, ``allocate`` gives each a range of slots, and ``file`` copies the boxes there.

Exactness: the grid only filters. An IoU above t >= 0 needs, along each axis, sides within a factor of t, and centres
less than (1 - t) / (1 + t) of the mean side apart. A search covers those levels and cells, with t lowered by far more
than an IoU's rounding error. That error is large only if both areas are near underflow, so such a box searches with
t = 0. The maps from side to level and from centre to cell are monotonic. Below a threshold of 0 boxes that are apart
count too, so every box stands in one place. A box whose every IoU is NaN, or 0 where that is too little, is not filed.

Sharing: slots are handed out atomically, so their order within a tier varies. No result depends on it.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .common import divide, is_finite, load_corners, real
from .comparing import last_key, load_classes, load_threshold
from .host import Host, Tunable

FILE_BLOCK = Tunable("nms.file_block", (256, 512, 1024))
CELLS = Tunable("nms.cells", (2, 1, 4))  # Along the longest side that a level can have.

# The words of `summary`, which start at 0. Both levels are kept as maxima, the finest as its distance from 255.
TAKING_PART, _FILED, _FINEST_USED, _COARSEST_USED, SUMMARY_WORDS = map(tl.constexpr, range(5))

# A bucket's row of `counts` is 0 and the size of each tier. Its row of `bounds` is its start and the end of each tier.
BUCKET_WORDS = tl.constexpr(4)

# As biased fp32 exponents. Smaller and larger boxes join these levels.
_FINEST, _COARSEST = tl.constexpr(8), tl.constexpr(240)


@triton.jit
def _level(side):
    return tl.minimum(tl.maximum(side.to(tl.float32).to(tl.int32, bitcast=True) >> 23, _FINEST), _COARSEST)


@triton.jit
def _scale(level, CELLS: tl.constexpr):
    # The power of two above the level's sides, and its cells to a unit of length.
    return ((level + 1) << 23).to(tl.float32, bitcast=True), ((253 - level) << 23).to(tl.float32, bitcast=True) * CELLS


@triton.jit
def _cell(coordinate, cells_per_unit):
    return tl.floor(tl.minimum(tl.maximum(coordinate * cells_per_unit, -536870912.0), 536870912.0)).to(tl.int32)


@triton.jit
def _bucket(label, level, column, row, total):
    # The factors are the fractions of the square roots of 2, 5, 11, 19 and 29, made odd.
    label = label.to(tl.int64)
    mixed = (label ^ (label >> 32)) * 0x6A09E667F3BCC909 + level.to(tl.int64) * 0x3C6EF372FE94F82B
    mixed += column.to(tl.int64) * 0x510E527FADE682D1 + row.to(tl.int64) * 0x5BE0CD19137E2179
    mixed = (mixed ^ (mixed >> 32)) * 0x629A292A367CD507
    return ((((mixed >> 32) & 0x7FFFFFFF) * total) >> 31) * BUCKET_WORDS


@triton.jit
def _tier(rank, total):
    return 1 + (rank >= total // 64).to(tl.int32) + (rank >= total // 8).to(tl.int32)


@triton.jit
def threshold_in(dtype: tl.constexpr, pointer, TEXT: tl.constexpr):
    if pointer is None:
        return real(TEXT, dtype == tl.float64)
    else:
        return load_threshold(pointer, dtype == tl.float64)


@triton.jit
def outline_of(box, listed, threshold):
    # Whether the box is filed, and its centre and sides as the grid sees them.
    width, height = box[2] - box[0], box[3] - box[1]
    area, anywhere = width * height, tl.zeros_like(width) + threshold < 0
    is_placed = listed & ~anywhere & (width > 0) & (area > 0) & is_finite(area)
    x, y = tl.where(is_placed, 0.5 * box[0] + 0.5 * box[2], 0.5), tl.where(is_placed, 0.5 * box[1] + 0.5 * box[3], 0.5)
    outline = x, y, tl.where(is_placed, width, 1.0), tl.where(is_placed, height, 1.0)
    return is_placed | (listed & anywhere & (area == area)), outline


@triton.jit
def _home(outline, label, rank, total, CELLS: tl.constexpr):
    level = _level(tl.maximum(outline[2], outline[3]))
    _, cells_per_unit = _scale(level, CELLS)
    column, row = _cell(outline[0], cells_per_unit), _cell(outline[1], cells_per_unit)
    return _bucket(label, level, column, row, total) + _tier(rank, total), level


@triton.jit
def detops_nms_count(
    boxes, boxes_s0, boxes_s1, classes, classes_s0, iou_threshold, order, keys, counts, summary, total,
    IOU_THRESHOLD: tl.constexpr, FP64: tl.constexpr, CELLS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, absent = tl.program_id(0).to(tl.int64) * BLOCK, last_key(keys.dtype.element_ty)
    if tl.load(keys + first) != absent:
        threshold = threshold_in(tl.float64 if FP64 else tl.float32, iou_threshold, IOU_THRESHOLD)
        rank = first + tl.arange(0, BLOCK)
        listed = tl.load(keys + rank, rank < total, other=absent) != absent
        row = tl.load(order + rank, listed, other=0)
        box = load_corners(boxes + row * boxes_s0, boxes_s1, listed, threshold.dtype)
        is_filed, outline = outline_of(box, listed, threshold)
        word, level = _home(outline, load_classes(classes, classes_s0, row, listed), rank, total, CELLS)
        tl.atomic_add(counts + word, 1, is_filed, sem="relaxed")
        tl.atomic_add(summary + TAKING_PART, tl.sum(listed.to(tl.int32), 0), sem="relaxed")
        tl.atomic_max(summary + _FINEST_USED, tl.max(tl.where(is_filed, 255 - level, 0), 0), sem="relaxed")
        tl.atomic_max(summary + _COARSEST_USED, tl.max(tl.where(is_filed, level, 0), 0), sem="relaxed")


@triton.jit
def detops_nms_allocate(counts, bounds, summary, total, BLOCK: tl.constexpr):
    word = tl.program_id(0).to(tl.int64) * (BLOCK * BUCKET_WORDS) + tl.arange(0, BLOCK * BUCKET_WORDS)
    listed = word // BUCKET_WORDS < total
    count = tl.load(counts + word, listed, other=0)
    start = tl.atomic_add(summary + _FILED, tl.sum(count, 0), sem="relaxed")
    # Each tier gets its start, which filing moves to its end.
    tl.store(bounds + word, start + tl.cumsum(count, 0) - count, listed)


@triton.jit
def detops_nms_file(
    boxes, boxes_s0, boxes_s1, classes, classes_s0, iou_threshold, order, summary, bounds,
    slot_boxes, slot_boxes_s0, slot_ranks, slot_classes, total,
    IOU_THRESHOLD: tl.constexpr, CELLS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, taking_part = tl.program_id(0).to(tl.int64) * BLOCK, tl.load(summary + TAKING_PART)
    if first < taking_part:
        threshold = threshold_in(slot_boxes.dtype.element_ty, iou_threshold, IOU_THRESHOLD)
        rank = first + tl.arange(0, BLOCK)
        listed = rank < taking_part
        row = tl.load(order + rank, listed, other=0)
        box = load_corners(boxes + row * boxes_s0, boxes_s1, listed, threshold.dtype)
        label = load_classes(classes, classes_s0, row, listed)
        is_filed, outline = outline_of(box, listed, threshold)
        word, _ = _home(outline, label, rank, total, CELLS)
        slot = tl.atomic_add(bounds + word, 1, is_filed, sem="relaxed")
        is_filed &= slot < total  # It keeps a launch in bounds when a profiler repeats it on the same buffers.
        corner = slot_boxes + slot
        for index in tl.static_range(4):
            tl.store(corner, box[index], is_filed)
            corner += slot_boxes_s0
        tl.store(slot_ranks + slot, rank.to(tl.int32), is_filed)
        if slot_classes is not None:
            tl.store(slot_classes + slot, label.to(tl.int64), is_filed)


@triton.jit
def _reach(centre, side, longest, stretch, share):
    # How far off the centre of a box with no side above `longest` can be. The second term covers the centres' rounding.
    slack = tl.abs(centre) * (1e-15 if centre.dtype == tl.float64 else 5e-7) + 1e-37
    return (0.5 * side + 0.5 * tl.minimum(side * stretch, longest)) * share + slack


@triton.jit
def window_of(outline, threshold, summary, CELLS: tl.constexpr):
    # What a box searches, as levels by rows by columns, and how many cells that makes. Where that is more than there
    # are boxes, it reads every slot as one cell.
    x, y, width, height = outline
    lowered = tl.where(width * height > 1e-30, threshold, 0.0)
    lowered = tl.maximum(tl.where(lowered < 0.9, lowered, 0.9) - 1e-3, 0.0)
    stretch, share = divide(tl.zeros_like(lowered) + 1, lowered), divide(1.001 * (1 - lowered), 1 + lowered)

    side = tl.maximum(width, height)
    finest = tl.maximum(_level(side * lowered), 255 - tl.load(summary + _FINEST_USED))
    coarsest = tl.minimum(_level(side * stretch), tl.load(summary + _COARSEST_USED))
    # A coarser level never takes more cells.
    longest, cells_per_unit = _scale(finest, CELLS)
    columns = _cell(2 * _reach(x, width, longest, stretch, share), cells_per_unit) + 2
    rows = _cell(2 * _reach(y, height, longest, stretch, share), cells_per_unit) + 2

    filed, levels = tl.load(summary + _FILED), coarsest - finest + 1
    is_too_wide = levels.to(tl.float32) * columns.to(tl.float32) * rows.to(tl.float32) > tl.minimum(filed, 1 << 30)
    reads_all = is_too_wide | (coarsest == _COARSEST)  # The sides of that level have no bound.
    columns, rows = tl.where(reads_all, 1, columns), tl.where(reads_all, 1, rows)
    window = finest, columns, rows, stretch, share, tl.where(reads_all, filed, 0)
    return window, tl.where(reads_all, 1, levels * rows * columns)


@triton.jit
def slots_of(cell, wanted, window, outline, label, rank, bounds, total, CELLS: tl.constexpr):
    # For one cell of a box's window, a range of slots that holds every better box in it.
    finest, columns, rows, stretch, share, every_slot = window
    x, y, width, height = outline
    line = cell // columns
    level = tl.minimum(finest + line // rows, _COARSEST)
    longest, cells_per_unit = _scale(level, CELLS)
    dx, dy = _reach(x, width, longest, stretch, share), _reach(y, height, longest, stretch, share)
    column, row = _cell(x - dx, cells_per_unit) + cell % columns, _cell(y - dy, cells_per_unit) + line % rows
    is_near = (column <= _cell(x + dx, cells_per_unit)) & (row <= _cell(y + dy, cells_per_unit))

    bucket, is_read = bounds + _bucket(label, level, column, row, total), wanted & is_near & (every_slot == 0)
    start, end = tl.load(bucket, is_read, other=0), tl.load(bucket + _tier(rank, total), is_read, other=0)
    return start, end + tl.where(wanted, every_slot, 0)


def file_boxes(host: Host, ranked: dict[str, Any], keys: Any, counts: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The grid, as arguments of a kernel. ``counts`` and the ``summary`` in ``ranked`` must hold zeros."""
    total, block, cells = ranked["total"], host.tuned(FILE_BLOCK), host.tuned(CELLS)
    programs = host.ceil_div(total, block)
    host.launch(
        detops_nms_count, programs, writes=["counts", "summary"],
        **ranked, keys=keys, counts=counts, FP64=dtype == torch.float64, CELLS=cells, BLOCK=block,
    )  # fmt: skip
    grid = {"bounds": host.empty(host.shape(counts), torch.int32)}
    host.launch(
        detops_nms_allocate, programs, writes=["bounds", "summary"],
        **grid, counts=counts, summary=ranked["summary"], total=total, BLOCK=block,
    )  # fmt: skip
    grid |= {"slot_boxes": host.empty([4, total], dtype), "slot_ranks": host.empty([total], torch.int32)}
    grid["slot_classes"] = None if ranked["classes"] is None else host.empty([total], torch.int64)
    host.launch(detops_nms_file, programs, writes=list(grid), **ranked, **grid, CELLS=cells, BLOCK=block)
    return {**grid, "CELLS": cells}
