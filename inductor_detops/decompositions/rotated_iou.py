"""The IoU of rotated boxes, and its gradient.

In the second box's frame, clamping the first one's outline into that box gives a closed curve around their
intersection, whose area is the integral of x dy. That is continuous in every input, so shared edges and corners are no
special case. A separating axis makes the IoU exactly 0. Lengths are in units of the pair's longest side.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from .direction import direction
from .precision import as_result


class Rotated(NamedTuple):
    x: Tensor
    y: Tensor
    half_width: Tensor
    half_height: Tensor
    cos: Tensor
    sin: Tensor
    finite: Tensor  # If not, the box is an empty one.

    def at(self, index: object) -> "Rotated":
        return Rotated(*(field[index] for field in self))  # type: ignore[index]


class _Pair(NamedTuple):
    """One box in the frame of another, whose corner is at (right, low). A pair that is apart is two unit squares."""

    x: Tensor
    y: Tensor
    w: Tensor
    h: Tensor
    cos: Tensor
    sin: Tensor
    right: Tensor
    low: Tensor
    unit: Tensor
    meet: Tensor


def read_rotated(boxes: Tensor, dtype: torch.dtype) -> Rotated:
    finite = boxes.to(dtype).isfinite().all(1)
    x, y, width, height, degrees = torch.where(finite[:, None], boxes.to(dtype), 0).unbind(1)
    return Rotated(x, y, width.clamp(min=0) / 2, height.clamp(min=0) / 2, *direction(degrees), finite)


def _pair(a: Rotated, b: Rotated) -> _Pair:
    dx, dy = a.x - b.x, a.y - b.y
    x, y = dx * b.cos - dy * b.sin, dx * b.sin + dy * b.cos
    cos, sin = a.cos * b.cos + a.sin * b.sin, a.sin * b.cos - a.cos * b.sin
    c, s, w, h, right, low = cos.abs(), sin.abs(), a.half_width, a.half_height, b.half_width, b.half_height
    meet = (x.abs() < right + w * c + h * s) & (y.abs() < low + w * s + h * c)
    meet = meet & ((x * cos - y * sin).abs() < w + right * c + low * s)
    meet = meet & ((x * sin + y * cos).abs() < h + right * s + low * c)
    meet = meet & (torch.minimum(w, h) > 0) & (torch.minimum(right, low) > 0)
    unit = torch.where(meet, torch.maximum(torch.maximum(w, h), torch.maximum(right, low)), 1).detach()
    x, y = (torch.where(meet, each, 0) / unit for each in (x, y))
    w, h, right, low = (torch.where(meet, side, 1) / unit for side in (w, h, right, low))
    return _Pair(x, y, w, h, cos, sin, right, low, unit, meet)


def _cut(start: Tensor, end: Tensor, limit: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The ends of a run clamped to [-limit, limit], and the shares of the run that are cut off at each."""
    first, last = (torch.minimum(torch.maximum(each, -limit), limit) for each in (start, end))
    run = torch.where(start == end, 1, end - start)
    return first, last, ((first - start) / run).clamp(0, 1), ((end - last) / run).clamp(0, 1)


def _areas(pair: _Pair) -> tuple[Tensor, Tensor]:
    """A quarter of the intersection and of the union. An empty union counts as 1."""
    x, y, w, h, cos, sin, right, low, *_ = pair
    xs, ys = (
        torch.stack([centre + u + v, centre - u + v, centre - u - v, centre + u - v, centre + u + v])
        for centre, u, v in ((x, w * cos, h * sin), (y, -w * sin, h * cos))
    )
    top, bottom, before, after = _cut(ys[:4], ys[1:], low)
    run = xs[1:] - xs[:4]
    start, end, before, after = _cut(xs[:4] + before * run, xs[1:] - after * run, right)
    both = ((bottom - top) * (start + end + (start - end) * (before - after))).sum(0) / 8
    both = torch.minimum(both.clamp(min=0), torch.minimum(w * h, right * low))
    union = w * h + right * low - both
    return both, torch.where(union > 0, union, 1)


def iou(a: Rotated, b: Rotated) -> Tensor:
    """The two are broadcast."""
    pair = _pair(a, b)
    both, union = _areas(pair)
    return torch.where(a.finite & b.finite, torch.where(pair.meet, (both / union).clamp(max=1), 0), torch.nan)


def _paired(boxes1: Tensor, boxes2: Tensor, aligned: bool) -> tuple[Rotated, Rotated]:
    a, b = (read_rotated(boxes, compute_dtype(boxes1, boxes2)) for boxes in (boxes1, boxes2))
    return a if aligned else a.at((slice(None), None)), b


def rotated_iou(boxes1: Tensor, boxes2: Tensor, aligned: bool) -> Tensor:
    return as_result(iou(*_paired(boxes1, boxes2, aligned)), boxes1.dtype)


def rotated_iou_backward(grad: Tensor, boxes1: Tensor, boxes2: Tensor, aligned: bool) -> tuple[Tensor, Tensor]:
    a, b = _paired(boxes1, boxes2, aligned)
    both, union = _areas(_pair(a, b))
    first, second = (_gradient(*boxes, grad.to(both.dtype), both / union, union) for boxes in ((a, b), (b, a)))
    if not aligned:
        first, second = first.sum(1), second.sum(0)
    return first.to(boxes1.dtype), second.to(boxes2.dtype)


def _inside(middle: tuple[Tensor, Tensor], along: tuple[Tensor, Tensor], half: Tensor, pair: _Pair) -> list[Tensor]:
    """The length of an edge that lies inside the other box, and its moment about the edge's middle."""
    start, end, share = -half, half, torch.ones_like(half)
    for position, step, limit in zip(middle, along, (pair.right, pair.low), strict=True):
        is_parallel = step == 0
        step = torch.where(is_parallel, 1, step)
        start = torch.where(is_parallel, start, torch.maximum(start, (-limit * step.sign() - position) / step))
        end = torch.where(is_parallel, end, torch.minimum(end, (limit * step.sign() - position) / step))
        share = torch.where(is_parallel, (1 + (limit - position.abs()).sign()) / 2, share)  # Half of a shared edge.
    start, end = (torch.where(end > start, each, 0) for each in (start, end))
    return [(end - start) * share, (end - start) * share * (end + start) / 2]


def _gradient(a: Rotated, b: Rotated, grad: Tensor, overlap: Tensor, union: Tensor) -> Tensor:
    """By the first box. The intersection grows by the outward speed of its edges, where they are in the other."""
    pair = _pair(a, b)
    x, y, w, h, cos, sin, *_ = pair
    (right, by_right), (left, by_left) = (
        _inside((x + side * cos, y - side * sin), (sin, cos), h, pair) for side in (w, -w)
    )
    (low, by_low), (top, by_top) = (_inside((x + side * sin, y + side * cos), (cos, -sin), w, pair) for side in (h, -h))
    across, down, gain = right - left, low - top, 1 + overlap
    lengths = [
        gain * (across * a.cos + down * a.sin),
        gain * (down * a.cos - across * a.sin),
        gain * (right + left) / 2 - overlap * 2 * h,
        gain * (low + top) / 2 - overlap * 2 * w,
    ]
    turning = gain * (by_right - by_left - by_low + by_top) * (math.pi / 180)
    slopes = torch.stack([*(each / pair.unit for each in lengths), turning], -1)
    # A box so small that its slopes overflow has none. An overflow that `grad` causes stays, for a GradScaler to see.
    slopes = (slopes / (4 * union)[..., None]).nan_to_num(0, 0, 0)
    return torch.where(pair.meet[..., None], slopes * grad[..., None], 0)
