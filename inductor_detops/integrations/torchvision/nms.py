"""``batched_nms`` as one op. torchvision's branches on the number of boxes, which is unknown while tracing."""

import torch
from torch import Tensor

from ..._compat.shapes import is_known
from .library import stand_in


@stand_in("torchvision.ops.boxes:batched_nms", "0728abf79168")
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    if is_known(boxes.numel() == 0):
        return boxes.new_empty(0, dtype=torch.int64)
    return torch.ops.detops.batched_nms(boxes, scores, idxs, iou_threshold)
