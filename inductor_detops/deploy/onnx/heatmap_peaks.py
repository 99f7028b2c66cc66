"""The peaks of heatmaps in ONNX: a loop over the detections, since each is resized to a size of its own."""

from onnxscript import FLOAT, INT64, script
from onnxscript.values import Opset

from .values import Value, op

_LARGEST_SIDE = float(1 << 15)
# Of any rank. A bare type is a scalar, from which ONNX would infer wrong shapes for all that follows.
_Floats: Value = FLOAT[...]  # type: ignore[misc]
_Integers: Value = INT64[...]  # type: ignore[misc]


@script(Opset("inductor_detops", 1), default_opset=op)
def _flat_peaks(maps: _Floats, sizes: _Integers, peaks: _Integers) -> _Integers:
    """Appends a row to ``peaks`` for each detection. ``sizes`` holds heights and widths."""
    count = op.Squeeze(op.Shape(maps, start=0, end=1))
    for n in range(count):
        planes = op.Gather(maps, op.Unsqueeze(n, [0]))
        shape = op.Concat(op.Shape(planes, start=0, end=2), op.Gather(sizes, n), axis=0)
        resized = op.Resize(planes, None, None, shape, mode="cubic")
        peaks = op.Concat(peaks, op.ArgMax(op.Reshape(resized, [0, 0, -1]), axis=2, keepdims=0), axis=0)
    return peaks


def heatmap_peaks(maps: Value, sizes: Value) -> Value:
    sizes = op.Cast(sizes, to=FLOAT.dtype)
    sizes = op.Cast(op.Clip(op.Where(op.IsNaN(sizes), 1.0, sizes), 1.0, _LARGEST_SIDE), to=INT64.dtype)
    none = op.Cast(
        op.ConstantOfShape(op.Concat(op.Constant(value_ints=[0]), op.Shape(maps, start=1, end=2), axis=0)),
        to=INT64.dtype,
    )
    flat = _flat_peaks(op.Cast(maps, to=FLOAT.dtype), op.Gather(sizes, [1, 0], axis=1), none)
    width = op.Gather(sizes, [0], axis=1)
    return op.Concat(op.Unsqueeze(op.Mod(flat, width), [2]), op.Unsqueeze(op.Div(flat, width), [2]), axis=2)
