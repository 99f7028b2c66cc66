"""mmcv's soft-NMS on ours."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ..._compat.dynamo import guard_scalar
from ..._core.precision import widen
from ...ops import soft_nms
from ..inclusive import just_below

DEFAULTS = {"iou_threshold": 0.3, "sigma": 0.5, "min_score": 0.001, "method": "linear"}


@torch.compiler.assume_constant_result
def _in_fp32(value: float) -> float:
    return ctypes.c_float(value).value


def decay(boxes: Tensor, scores: Tensor, groups: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Indices and scores. mmcv picks the best box of a group before it looks at ``min_score``."""
    options, scores = {name: given.get(name, default) for name, default in DEFAULTS.items()}, widen(scores.detach())
    options["iou_threshold"] = just_below(_in_fp32(guard_scalar(options["iou_threshold"])))
    order = scores.argsort(descending=True, stable=True)
    order = order[groups[order].argsort(stable=True)]
    place = torch.arange(order.shape[0], device=order.device)
    leads = (place == 0) | (groups[order] != groups[order[(place - 1).clamp(min=0)]])
    is_raised = leads.scatter(0, order, leads) & (scores < options["min_score"])
    keep, decayed = soft_nms(boxes, torch.where(is_raised, options["min_score"], scores), classes=groups, **options)
    decayed = torch.where(is_raised[keep], scores[keep], decayed)
    order = decayed.argsort(descending=True, stable=True)
    return keep[order], decayed[order]
