"""What ``mmcv-lite`` lacks: the compiled module that ``mmcv.ops``, and so MMDetection, cannot be imported without."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor

from ..._core.precision import widen
from .soft import decay

_NAME = "mmcv._ext"
_AVERAGE = 1
_SOFT_METHODS = {1: "linear", 2: "gaussian"}


def provide_mmcv_ops() -> None:
    """Lets MMDetection run on ``mmcv-lite``, with no extension to build. Call it before importing MMDetection.

    NMS, soft-NMS and average RoIAlign then work, in eager too. mmcv's other ops raise ``NotImplementedError`` when
    they are called. Where mmcv has its own extension, this does nothing.
    """
    if _NAME not in sys.modules and importlib.util.find_spec(_NAME) is None:
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_NAME, None))
        vars(module).update(
            __getattr__=_missing,
            nms=nms,
            softnms=softnms,
            roi_align_forward=roi_align_forward,
            roi_align_backward=roi_align_backward,
        )
        sys.modules[_NAME] = module


def _refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"inductor_detops has no stand-in for mmcv's {what}. Install mmcv with its extension.")


def _missing(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise _refusal(name)

    return refuse


def _grown(boxes: Tensor, offset: int) -> Tensor:
    """With an ``offset`` of 1, the far corner is inside the box."""
    return torch.cat([widen(boxes[:, :2]), widen(boxes[:, 2:]) + offset], 1)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return torchvision.ops.nms(_grown(boxes, offset), scores.to(widen(boxes).dtype), iou_threshold)


def softnms(boxes: Tensor, scores: Tensor, found: Tensor, method: int, offset: int, **options: float) -> Tensor:
    if method not in _SOFT_METHODS:
        raise _refusal('soft_nms with method="naive"')
    options_by_name = {**options, "method": _SOFT_METHODS[method]}
    keep, decayed = decay(_grown(boxes, offset), scores, torch.zeros_like(scores), options_by_name)
    found[: len(keep)] = torch.cat([boxes[keep], decayed[:, None]], 1)
    return keep


def _options(given: dict[str, Any]) -> list[Any]:
    if given["pool_mode"] != _AVERAGE:
        raise _refusal('RoIAlign with pool_mode="max"')
    return [given[name] for name in ("spatial_scale", "aligned_height", "aligned_width", "sampling_ratio", "aligned")]


def roi_align_forward(maps: Tensor, rois: Tensor, output: Tensor, *_: Tensor, **given: Any) -> None:
    output.copy_(torch.ops.torchvision.roi_align(widen(maps), rois.to(widen(maps).dtype), *_options(given)))


def roi_align_backward(grad: Tensor, rois: Tensor, _y: Tensor, _x: Tensor, output: Tensor, **given: Any) -> None:
    grad, options = widen(grad), _options(given)
    arguments = *options[:3], *output.shape, *options[3:]
    output.copy_(torch.ops.torchvision._roi_align_backward(grad, rois.to(grad.dtype), *arguments))
