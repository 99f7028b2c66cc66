"""Anchors that the graph computes. The heads keep theirs between calls, and a module that changes compiles again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .library import stand_in

_HEAD = "ultralytics.nn.modules.head"


def _with_nothing_cached(key: str, nothing: Any) -> Callable[..., Any]:
    def call(original: Callable[..., Any], self: Any, *args: Any) -> Any:
        setattr(self, key, nothing)
        result = original(self, *args)
        setattr(self, key, nothing)
        return result

    return call


stand_in(f"{_HEAD}:Detect._get_decode_boxes")(_with_nothing_cached("shape", None))
stand_in(f"{_HEAD}:RTDETRDecoder._get_decoder_input")(_with_nothing_cached("shapes", ()))


@stand_in("ultralytics.utils.tal:make_anchors", "a4648f9ad49d")
def cell_centres(original: Callable[..., Any], maps: Any, strides: Any, offset: float) -> tuple[Tensor, Tensor]:
    """Ultralytics reads each stride out of its tensor, as a float that Dynamo then loses track of."""
    if not isinstance(maps, list):
        return original(maps, strides, offset)
    like, centres, steps = maps[0], [], []
    for level, features in enumerate(maps):
        height, width = features.shape[2:]
        y, x = [torch.arange(cells, device=like.device).to(like.dtype) + offset for cells in (height, width)]
        centres.append(torch.stack([x.expand(height, width), y[:, None].expand(height, width)], 2).flatten(0, 1))
        steps.append((like.new_ones(height * width, 1) * strides[level]).to(like.dtype))
    return torch.cat(centres), torch.cat(steps)
