"""How every kind of NMS compares scores, classes and overlaps.

Exactness: the IoU is the reference's expression, in its order and precision, with no fused or approximate operation.
"""

import ctypes
import struct

import torch
import triton
import triton.language as tl

from .common import divide


@triton.jit
def ascending_key(value):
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
def last_key(dtype: tl.constexpr):
    # For a row that takes no part. It is above the negated key of every score.
    return tl.full((), 0x7FFFFFFFFFFFFFFF if dtype == tl.int64 else 0x7FFFFFFF, dtype)


@triton.jit
def load_classes(classes, stride, index, mask):
    # As integers that are equal just if the classes are.
    if classes is None:
        return tl.zeros_like(index)
    else:
        return ascending_key(tl.load(classes + index * stride, mask, other=0))


@triton.jit
def upright_iou(a, b):
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    both = width * tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    return divide(both, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - both)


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


def largest_not_above(threshold: float, dtype: torch.dtype) -> float:
    """The reference compares an IoU with a double. No value of ``dtype`` lies between this and that double."""
    if dtype == torch.float64:
        return threshold
    nearest = ctypes.c_float(threshold).value
    if not nearest > threshold:
        return nearest
    (bits,) = struct.unpack("I", struct.pack("f", nearest))
    return struct.unpack("f", struct.pack("I", bits + 1 if bits >> 31 else bits - 1))[0]
