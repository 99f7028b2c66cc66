"""``batched_nms`` as one op, and both forms of NMS with a threshold that is an input of the graph.

torchvision's ``batched_nms`` branches on the number of boxes, which is unknown while tracing. Its op's schema makes the
threshold a constant, so each new value would compile again, and one that comes from a tensor could not be traced.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._compat.inductor import custom_lowering
from ..._compat.shapes import is_known, is_static
from ...ops.ranking import as_scalar
from ...ops.selection import GPU_TYPES
from .library import stand_in


@torch.compiler.assume_constant_result
def _has_users_lowering() -> bool:
    return any(custom_lowering(op.default) for op in (torch.ops.torchvision.nms, torch.ops.detops.batched_nms))


def _as_input(threshold: Any, device: torch.device) -> Tensor | None:
    """The threshold as a scalar tensor, or None if it is to be a constant of the graph."""
    if isinstance(threshold, Tensor | np.ndarray):  # To Dynamo, NumPy's scalars are arrays.
        tensor = torch.as_tensor(threshold, device=device).detach().reshape(())
        return tensor if tensor.is_floating_point() else tensor.float()
    is_symbol = isinstance(threshold, float | torch.SymFloat) and not is_static(threshold)
    if is_symbol and device.type in ("cpu", *GPU_TYPES) and not _has_users_lowering():
        return as_scalar(threshold, device)
    return None


@stand_in("torchvision.ops.boxes:nms")
def nms(original: Callable[..., Tensor], boxes: Tensor, scores: Tensor, iou_threshold: Any) -> Tensor:
    if boxes.is_quantized or (threshold := _as_input(iou_threshold, boxes.device)) is None:
        return original(boxes, scores, iou_threshold)
    return torch.ops.detops.tunable_nms(boxes, scores, None, threshold)


@stand_in("torchvision.ops.boxes:batched_nms", "0728abf79168")
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: Any) -> Tensor:
    if is_known(boxes.numel() == 0):
        return boxes.new_empty(0, dtype=torch.int64)
    if (threshold := _as_input(iou_threshold, boxes.device)) is None:
        return torch.ops.detops.batched_nms(boxes, scores, idxs, iou_threshold)
    return torch.ops.detops.tunable_nms(boxes, scores, idxs, threshold)
