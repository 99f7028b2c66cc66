"""Fast NMS and Matrix NMS of ranked boxes. Both are maxima over the better boxes, which a program takes for 16 boxes.

Matrix NMS is two launches: each box's largest overlap, and then its decay. No matrix is stored.

Sharing: none.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.precision import compute_dtype
from .common import divide, load_corners, real, store_rounded
from .comparing import load_classes, load_threshold, upright_iou
from .host import Host

_BLOCK, _SCAN = 16, 32


@triton.jit
def _load_shapes(pointer, stride, mask, dtype: tl.constexpr, PROBABILISTIC: tl.constexpr):
    first, second, third, fourth = load_corners(pointer, stride, mask, dtype)
    fifth = tl.load(pointer + stride + stride + stride + stride, mask, other=0).to(dtype) if PROBABILISTIC else first
    return first, second, third, fourth, fifth


@triton.jit
def _probabilistic_iou(a, b):
    guard = tl.full((), 1e-7, a[0].dtype)
    dx, dy, across, down, skew = a[0] - b[0], a[1] - b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4]
    own = tl.maximum(a[2] * a[3] - a[4] * a[4], 0.0) * tl.maximum(b[2] * b[3] - b[4] * b[4], 0.0)
    determinant = across * down - skew * skew
    apart = (across * dy * dy + down * dx * dx - 2 * skew * dx * dy) / (determinant + guard)
    distance = apart * 0.25 + tl.log(determinant / (4 * tl.sqrt(own) + guard) + guard) * 0.5
    distance = tl.where(distance < guard, guard, tl.where(distance > 100, 100, distance))  # A NaN stays.
    return 1 - tl.sqrt(1 - tl.exp(-distance) + guard)


@triton.jit
def detops_parallel_nms(
    boxes, boxes_s0, boxes_s1, classes, classes_s0, suffered, threshold, output, total,
    RESULT: tl.constexpr, OPTION: tl.constexpr, PROBABILISTIC: tl.constexpr, FP64: tl.constexpr,
    BLOCK: tl.constexpr, SCAN: tl.constexpr,
):  # fmt: skip
    option, first = real(OPTION, FP64), tl.program_id(0).to(tl.int64) * BLOCK
    rank = first + tl.arange(0, BLOCK)[:, None]
    own = _load_shapes(boxes + rank * boxes_s0, boxes_s1, rank < total, option.dtype, PROBABILISTIC)
    label = load_classes(classes, classes_s0, rank, rank < total)
    most = tl.full((BLOCK, SCAN), float("-inf"), option.dtype)
    for start in range(0, first + BLOCK, SCAN):
        other = start + tl.arange(0, SCAN)[None, :].to(tl.int64)
        better = _load_shapes(boxes + other * boxes_s0, boxes_s1, other < total, option.dtype, PROBABILISTIC)
        value = _probabilistic_iou(better, own) if PROBABILISTIC else upright_iou(better, own)
        if suffered is not None:
            theirs = tl.load(suffered + other, other < total, other=0)
            value = value * value - theirs * theirs if RESULT == "gaussian" else divide(value - theirs, 1 - theirs)
        counts = (other < rank) & (load_classes(classes, classes_s0, other, other < total) == label)
        most = tl.where(counts & (value > most), value, most)
    largest = tl.max(most, 1, keep_dims=True)
    if RESULT == "mask":
        tl.store(output + rank, ~(largest > load_threshold(threshold, FP64)), rank < total)
    else:
        largest = tl.maximum(largest, 0.0)
        if suffered is not None:
            largest = tl.exp(divide(-largest, option)) if RESULT == "gaussian" else 1 - largest
        store_rounded(output + rank, largest, rank < total)


def _launch(host: Host, boxes: Any, classes: Any, dtype: torch.dtype, **changes: Any) -> Any:
    options = {"suffered": None, "threshold": None, "OPTION": 0.0, "PROBABILISTIC": False, **changes}
    total = host.shape(boxes)[0]
    output = host.empty([total], dtype)
    host.launch(
        detops_parallel_nms, host.ceil_div(total, _BLOCK), writes=["output"], boxes=boxes, classes=classes,
        output=output, total=total, FP64=compute_dtype(boxes) == torch.float64, BLOCK=_BLOCK, SCAN=_SCAN, **options,
    )  # fmt: skip
    return output


def fast_nms_mask(host: Host, boxes: Any, classes: Any, iou_threshold: Any, probabilistic: bool) -> Any:
    options = {"threshold": iou_threshold, "PROBABILISTIC": bool(probabilistic)}
    return _launch(host, boxes, classes, torch.bool, RESULT="mask", **options)


def matrix_nms_decay(host: Host, boxes: Any, classes: Any, gaussian: bool, sigma: float) -> Any:
    suffered = _launch(host, boxes, classes, compute_dtype(boxes), RESULT="overlap")
    method = "gaussian" if gaussian else "linear"
    return _launch(host, boxes, classes, boxes.dtype, suffered=suffered, RESULT=method, OPTION=float(sigma))
