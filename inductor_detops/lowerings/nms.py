"""The NMS ops on one C++ kernel."""

from typing import Any

import sympy
import torch

from .._compat.inductor import V, first_rows, ir, lowering
from .buffers import new_buffer
from .cpp_call import Out, call_cpp

# The key, in a node's metadata, of how many survivors the graph reads at most.
MOST_READ = "detops_most_read"


def _suppress(
    boxes: Any, scores: Any, iou_threshold: Any, size: Any, score_threshold: float | None, classes: Any
) -> tuple[Any, Any]:
    keep, count = (new_buffer(boxes, [n], dtype=torch.int64) for n in (size, 1))
    score_threshold = None if score_threshold is None else float(score_threshold)
    iou_threshold = iou_threshold if isinstance(iou_threshold, ir.IRNode) else float(iou_threshold)
    call_cpp("nms.h", "nms", boxes, scores, classes, iou_threshold, score_threshold, Out(keep), Out(count))
    return keep, count


def batched_nms(boxes: Any, scores: Any, classes: Any, iou_threshold: Any) -> Any:
    most = V.graph.current_node.meta.get(MOST_READ)
    size = sympy.Min(boxes.get_size()[0], sympy.oo if most is None else most)
    return first_rows(*_suppress(boxes, scores, iou_threshold, size, None, classes))


def tunable_nms(boxes: Any, scores: Any, classes: Any, iou_threshold: Any) -> Any:
    return batched_nms(boxes, scores, classes, lowering.to_dtype(iou_threshold, torch.float64))


def nms(boxes: Any, scores: Any, iou_threshold: float) -> Any:
    return batched_nms(boxes, scores, None, iou_threshold)


def nms_padded(*args: Any) -> tuple[Any, Any]:
    keep, count = _suppress(*args)
    return keep, lowering.view(count, [])
