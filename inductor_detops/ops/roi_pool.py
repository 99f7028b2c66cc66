"""Max pooling of RoIs."""

import torch
from torch import Tensor

from .roi import Arguments, define_roi_op


def _read_at_argmax(known: Arguments) -> Tensor:
    maps, argmax = known["input"], known["argmax"]
    image = known["rois"][:, 0].long()[:, None, None, None]
    channel = torch.arange(maps.shape[1], device=maps.device)[:, None, None]
    return torch.where(argmax >= 0, maps.flatten(2)[image, channel, argmax.clamp(min=0)], 0)


DEFINITIONS = define_roi_op("roi_pool", index="argmax", transpose_of_backward=_read_at_argmax)
