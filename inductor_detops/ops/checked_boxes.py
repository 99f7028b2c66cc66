"""The check of a training target for degenerate boxes, as an op that a graph can hold and that returns the boxes."""

import torch
from torch import Tensor

from .._core.errors import InvalidBoxesError


@torch.library.custom_op("detops::_checked_boxes", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def checked_boxes(boxes: Tensor, target: int) -> Tensor:
    for row in (boxes[:, 2:] <= boxes[:, :2]).any(1).nonzero()[:1, 0].tolist():
        raise InvalidBoxesError(
            f"All bounding boxes should have positive height and width, but box {row} of the target at index {target} "
            f"is {boxes[row].tolist()} (x1, y1, x2, y2). Remove such boxes from the data."
        )
    return boxes.clone(memory_format=torch.contiguous_format)


checked_boxes.register_fake(lambda boxes, target: boxes.new_empty(boxes.shape))
checked_boxes.register_autograd(lambda ctx, grad: (grad, None))
