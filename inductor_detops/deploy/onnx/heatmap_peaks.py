"""The peaks of heatmaps in ONNX: a loop over the detections, since each is resized to a size of its own.

TensorRT has no cubic ``Resize``, so a matrix resizes each axis. It also wants what a loop carries to keep its shape.
"""

from onnxscript import FLOAT, INT64, script
from onnxscript.values import Opset

from .values import Value, length, op

_LARGEST_SIDE = float(1 << 15)
# Of any rank. A bare type is a scalar, from which ONNX would infer wrong shapes for all that follows.
_Floats: Value = FLOAT[...]  # type: ignore[misc]
_Integers: Value = INT64[...]  # type: ignore[misc]


@script(Opset("inductor_detops", 1), default_opset=op)
def _flat_peaks(maps: _Floats, sizes: _Floats, peaks: _Integers) -> _Integers:
    """Fills a row of ``peaks`` for each detection. The maps come with two more cells at each edge."""
    rows = op.Cast(op.Squeeze(op.Shape(maps, start=2, end=3)), to=1) - 4.0
    columns = op.Cast(op.Squeeze(op.Shape(maps, start=3, end=4)), to=1) - 4.0
    cells = op.Range(-2.0, op.Max(rows, columns) + 2.0, 1.0)
    count = op.Squeeze(op.Shape(maps, start=0, end=1))
    for n in range(count):
        width = op.Gather(op.Gather(sizes, n), 0)
        height = op.Gather(op.Gather(sizes, n), 1)
        y = (op.Range(0.0, height, 1.0) + 0.5) * (rows / height) - 0.5
        x = (op.Range(0.0, width, 1.0) + 0.5) * (columns / width) - 0.5
        # PyTorch's cubic kernel, with a row for each y and then for each x.
        d = op.Min(op.Abs(op.Unsqueeze(op.Concat(y, x, axis=0), [1]) - cells), 2.0)
        weights = op.Where(d <= 1.0, (1.25 * d - 2.25) * d * d + 1.0, (((d - 5.0) * d + 8.0) * d - 4.0) * -0.75)
        down = op.Slice(weights, [0, 0], op.Concat(op.Shape(y), op.Shape(maps, start=2, end=3), axis=0))
        rest = op.Slice(weights, op.Shape(y), op.Shape(weights, end=1), [0])
        across = op.Slice(rest, [0], op.Shape(maps, start=3, end=4), [1])
        resized = op.MatMul(down, op.MatMul(op.Gather(maps, n), op.Transpose(across, perm=[1, 0])))
        peak = op.ArgMax(op.Reshape(resized, [0, -1]), axis=1, keepdims=0)
        peaks = op.ScatterND(peaks, op.Unsqueeze(n, [0, 1]), op.Unsqueeze(peak, [0]))
    return peaks


def heatmap_peaks(maps: Value, sizes: Value) -> Value:
    sizes = op.Cast(sizes, to=FLOAT.dtype)
    sizes = op.Cast(op.Clip(op.Where(op.IsNaN(sizes), 1.0, sizes), 1.0, _LARGEST_SIDE), to=INT64.dtype)
    zeros = op.Cast(op.ConstantOfShape(op.Shape(maps, end=2)), to=INT64.dtype)
    maps = op.Cast(maps, to=FLOAT.dtype)
    for axis in (2, 3):
        cells = length(maps, axis)
        maps = op.Gather(maps, op.Min(op.Max(op.Range(-2, op.Add(cells, 2), 1), 0), op.Sub(cells, 1)), axis=axis)
    flat = _flat_peaks(maps, op.Cast(sizes, to=FLOAT.dtype), zeros)
    width = op.Gather(sizes, [0], axis=1)
    return op.Concat(op.Unsqueeze(op.Mod(flat, width), [2]), op.Unsqueeze(op.Div(flat, width), [2]), axis=2)
