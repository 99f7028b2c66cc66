"""Rows for the IoU and the NMS of rotated boxes. The reference clips polygons, one pair at a time."""

import math

import torch

from . import nms
from .draw import geometry_dtypes, laid_out, other_dtype
from .table import OpInfo, upcast, wrong_dtype, wrong_shape


def corners(x, y, width, height, degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    steps = [(a * max(width, 0) / 2, b * max(height, 0) / 2) for a, b in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    return [(x + u * cos + v * sin, y - u * sin + v * cos) for u, v in steps]


def _edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def _iou(first, second):
    polygon = corners(first[0] - second[0], first[1] - second[1], *first[2:])
    for (ax, ay), (bx, by) in _edges(corners(0, 0, *second[2:])):
        sided, polygon = [(x, y, (bx - ax) * (y - ay) - (by - ay) * (x - ax)) for x, y in polygon], []
        for (x, y, side), (next_x, next_y, next_side) in _edges(sided):
            polygon += [(x, y)] if side >= 0 else []
            if (side >= 0) != (next_side >= 0):
                share = side / (side - next_side)
                polygon.append((x + share * (next_x - x), y + share * (next_y - y)))
    both = sum(x * next_y - y * next_x for (x, y), (next_x, next_y) in _edges(polygon)) / 2
    return both / (first[2] * first[3] + second[2] * second[3] - both)


def ious(first, second, wanted=True):
    """In fp64, of two tensors of boxes that broadcast. Pairs that are not ``wanted`` are left at 0."""
    first, second = torch.broadcast_tensors(first.detach().double(), second.detach().double())
    finite = (first + second).isfinite().all(-1)
    reach = (first[..., 2:4].norm(dim=-1) + second[..., 2:4].norm(dim=-1)) / 2
    near = ((first - second)[..., :2].norm(dim=-1) < reach) & (first.minimum(second)[..., 2:4] > 0).all(-1)
    result, near = torch.where(finite, 0.0, torch.nan).double(), near & finite & wanted
    result[near] = result.new_tensor(list(map(_iou, first[near].tolist(), second[near].tolist())))
    return result


def turned_scene(draw, count):
    """Half of the boxes nearly repeat another. A few are upright, empty or inverted."""
    upright = draw.boxes(count, 200, 300, overhang=0.1)
    centres, degrees = (upright[:, :2] + upright[:, 2:]) / 2, draw.uniform(count, 1) * 900 - 450
    boxes = torch.cat([centres, upright[:, 2:] - upright[:, :2], degrees], 1)
    boxes[count - count // 2 :] = boxes[: count // 2] + 2 * draw.normal(count // 2, 5)
    if count > 30:
        boxes[:6, 4], boxes[7, 2], boxes[8, 3] = torch.arange(6) * 90.0 - 180, 0, -5
    return boxes


def _iou_samples(draw, dtype):
    geometry = geometry_dtypes(dtype)
    for rows, columns, aligned, layout, second_dtype in [
        (6, 6, False, "contiguous", next(geometry)),
        (draw.integer(33, 40), draw.integer(65, 70), False, "strided", next(geometry)),
        (13, 13, True, "channels_last", next(geometry)),
        (1100, 1100, True, "offset", other_dtype(dtype)),
        (1, 1, False, "contiguous", next(geometry)),
        (0, 3, False, "contiguous", next(geometry)),
    ]:
        second = turned_scene(draw, columns)
        first = second[:rows] + 3 * draw.normal(rows, 5)
        yield laid_out(first, dtype, layout), laid_out(second, second_dtype, layout), aligned


def _iou_reference(first, second, aligned):
    return ious(first if aligned else first[:, None], second).to(first.dtype)


def _iou_faults(first, second, _):
    yield wrong_shape(0, "boxes1", first[:, :4], "N,5")
    yield wrong_shape(1, "boxes2", second[0], "M,5")
    yield {1: second[1:], 2: True}, r"boxes2 has shape \[5,5\], but \[6,5\]"
    yield wrong_dtype(1, "boxes2", second.long())


def _nms_samples(draw, dtype):
    for count, threshold, layout, by_class in [
        (draw.integer(20, 30), 0.2, "contiguous", True),
        (draw.integer(130, 150), 0.5, "strided", False),
        (draw.integer(65, 80), 0.0, "channels_last", True),
        (33, -0.1, "offset", True),
        (1, 0.5, "contiguous", False),
        (0, 0.5, "contiguous", True),
    ]:
        classes = laid_out(draw.integers(0, 2, count), torch.int64, layout) if by_class else None
        yield laid_out(turned_scene(draw, count), dtype, layout), classes, threshold


def nms_rotated_mask(boxes, classes, iou_threshold):
    (boxes,), kept = upcast(boxes), torch.ones(len(boxes), dtype=torch.bool)
    rivals = nms.better_in_class(len(boxes), classes)
    for rank in range(len(boxes)):
        if kept[rank]:
            overlaps = ious(boxes[rank], boxes, rivals[rank] & kept).to(boxes.dtype).double() > iou_threshold
            kept &= ~(overlaps & rivals[rank])
    return kept


OPS = (
    OpInfo("detops::rotated_iou", _iou_samples, _iou_reference, _iou_faults, (0, 1)),
    OpInfo("detops::nms_rotated_mask", _nms_samples, nms_rotated_mask, nms.ranked_faults),
)
