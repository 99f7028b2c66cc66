"""``roi_align`` and its pyramid on ONNX's ``RoiAlign``, which is never shown a RoI that it cannot take safely."""

import math
from collections.abc import Sequence
from typing import Any

from onnxscript import ir

from .values import INT64, Value, all_finite, column, constant, length, onnx_dtype, op, positions, require_constants


def roi_align(input: Value, rois: Value, *options: Any) -> Value:
    dtype = onnx_dtype(input, rois)
    rois = op.Cast(rois, to=dtype)
    pooled = _pool(input, rois, dtype, *options)
    return op.Cast(_nan_unless_finite(pooled, rois, dtype), to=input.dtype)


def multiscale_roi_align(features: Sequence[Value], rois: Value, levels: Value, scales: Any, *options: Any) -> Value:
    dtype = onnx_dtype(*features, rois)
    rois = op.Cast(rois, to=dtype)
    rows = [positions(op.Equal(levels, level)) for level in range(len(features))]
    pooled = [
        _pool(maps, op.Gather(rois, here), dtype, scale, *options)
        for maps, here, scale in zip(features, rows, scales, strict=True)
    ]
    # The first row of the table is zeros, for the RoIs whose level names no map.
    zeros = op.Expand(constant(0.0, dtype), op.Concat(constant([1], INT64), op.Shape(pooled[0], start=1), axis=0))
    listed = op.Concat(*rows, axis=0)
    source = op.ScatterElements(op.Mul(levels, 0), listed, op.Add(op.Range(0, length(listed), 1), 1))
    output = op.Gather(op.Concat(zeros, *pooled, axis=0), source)
    return op.Cast(_nan_unless_finite(output, rois, dtype), to=features[0].dtype)


def _pool(
    maps: Value, rois: Value, dtype: ir.DataType, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Value:
    require_constants("roi_align", spatial_scale=scale, pooled_height=height, pooled_width=width, sampling_ratio=ratio)
    # The operator's own scale is a float32 whatever the dtype.
    corners = op.Mul(op.Slice(rois, [1], [5], [1]), constant(scale, dtype))
    usable = all_finite(corners)
    if aligned and ratio <= 0:
        # An inverted side would ask for a negative number of samples. It takes none, as an empty one does.
        for axis in range(2):
            usable = op.And(usable, op.LessOrEqual(column(corners, axis), column(corners, axis + 2)))
    return op.RoiAlign(
        op.Cast(maps, to=dtype),
        op.Where(op.Unsqueeze(usable, [1]), corners, constant(0.0, dtype)),
        op.Cast(column(rois, 0), to=INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(ratio, 0),
    )


def _nan_unless_finite(pooled: Value, rois: Value, dtype: ir.DataType) -> Value:
    finite = all_finite(op.Slice(rois, [1], [5], [1]))
    return op.Add(pooled, op.Unsqueeze(op.Where(finite, constant(0.0, dtype), constant(math.nan, dtype)), [1, 2, 3]))
