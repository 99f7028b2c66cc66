"""The NMS ops on one C++ kernel."""

from typing import Any

import sympy
import torch

from .._compat.inductor import V, first_rows, ir, lowering
from .buffers import new_buffer
from .cpp_call import Out, call_cpp

# The key, in a node's metadata, of how many survivors the graph reads at most.
MOST_READ = "detops_most_read"


def rows_read(rows: Any) -> Any:
    most = V.graph.current_node.meta.get(MOST_READ)
    return sympy.Min(rows, sympy.oo if most is None else most)


def _suppress(boxes: Any, scores: Any, iou_threshold: Any, size: Any, filter: Any, classes: Any) -> tuple[Any, Any]:
    """``filter`` is a threshold for the scores, a flag for each box, or None."""
    keep, count = (new_buffer(boxes, [n], dtype=torch.int64) for n in (size, 1))
    filter = filter if filter is None or isinstance(filter, ir.IRNode) else float(filter)
    is_tensor = isinstance(iou_threshold, ir.IRNode)
    iou_threshold = lowering.to_dtype(iou_threshold, torch.float64) if is_tensor else float(iou_threshold)
    call_cpp("nms.h", "nms", boxes, scores, classes, iou_threshold, filter, Out(keep), Out(count))
    return keep, count


def batched_nms(boxes: Any, scores: Any, classes: Any, iou_threshold: Any) -> Any:
    size = rows_read(boxes.get_size()[0])
    return first_rows(*_suppress(boxes, scores, iou_threshold, size, None, classes))


tunable_nms = batched_nms


def nms(boxes: Any, scores: Any, iou_threshold: float) -> Any:
    return batched_nms(boxes, scores, None, iou_threshold)


def nms_padded(*args: Any) -> tuple[Any, Any]:
    keep, count = _suppress(*args)
    return keep, lowering.view(count, [])


def masked_nms(boxes: Any, scores: Any, classes: Any, iou_threshold: Any, candidates: Any, size: Any) -> Any:
    return nms_padded(boxes, scores, iou_threshold, size, candidates, classes)
