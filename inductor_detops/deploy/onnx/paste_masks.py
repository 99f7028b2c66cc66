"""Mask pasting in ONNX with no loop: resizing is separable, so each mask is multiplied by a matrix on either side.

The geometry is that of ``decompositions/paste_masks.py``.
"""

from .values import Value, all_finite, column, constant, length, onnx_dtype, op


def paste_masks(masks: Value, boxes: Value, height: Value, width: Value, padding: int) -> Value:
    dtype = onnx_dtype(masks, boxes)
    boxes, half, frame = op.Cast(boxes, to=dtype), constant(0.5, dtype), constant(float(padding), dtype)
    rows, columns = (op.Cast(length(masks, axis), to=dtype) for axis in (2, 3))

    low, high = op.Slice(boxes, [0], [2], [1]), op.Slice(boxes, [2], [4], [1])
    centre = (high + low) * half
    reach = (high - low) * half * ((columns + frame + frame) / columns)
    corners = op.Concat(centre - reach, centre + reach, axis=1)
    corners = op.Sign(corners) * op.Floor(op.Abs(corners))
    corners = op.Where(op.Unsqueeze(all_finite(corners), [1]), corners, constant(-1.0, dtype))

    x1, y1, x2, y2 = (op.Unsqueeze(column(corners, index), [1, 2, 3]) for index in range(4))
    down = _weights(y1, y2, rows, op.Cast(height, to=dtype), frame, dtype, 1)
    across = _weights(x1, x2, columns, op.Cast(width, to=dtype), frame, dtype, 0)
    return op.Cast(down @ (op.Cast(masks, to=dtype) @ across), to=masks.dtype)


def _weights(first: Value, last: Value, cells: Value, pixels: Value, frame: Value, dtype: Value, axis: int) -> Value:
    """[N, 1, pixels, cells], or with ``axis`` 0 its transpose: the share of each cell of a mask in each pixel."""
    zero, half, one = (constant(number, dtype) for number in (0.0, 0.5, 1.0))
    pixel = op.Unsqueeze(op.Range(zero, pixels, one), [axis])
    framed = cells + frame + frame
    source = op.Clip(framed / (last - first + one) * (pixel - first + half) - half, zero, framed - one)
    source = op.Where(op.And(pixel >= first, pixel <= last), source, -one)
    return op.Max(one - op.Abs(source - op.Unsqueeze(op.Range(zero, cells, one) + frame, [1 - axis])), zero)
