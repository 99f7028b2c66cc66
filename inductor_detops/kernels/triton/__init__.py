"""Triton kernels for CUDA, ROCm and XPU. This package imports torch and triton alone.

``KERNELS[name](host, *args)`` runs an op on the arguments of its schema, already checked for shape and dtype. A kernel
cannot raise without the host waiting for it, so a RoI whose batch index names no image is treated as a non-finite one.
"""

from collections.abc import Callable
from typing import Any

from . import deform_conv2d, nms, paste_masks, roi_align, roi_pool

__all__ = ["KERNELS", "UNORDERED"]

KERNELS: dict[str, Callable[..., Any]] = {
    "torchvision::nms": nms.nms,
    "detops::batched_nms": nms.batched_nms,
    "detops::nms_padded": nms.nms_padded,
    "torchvision::roi_align": roi_align.roi_align,
    "torchvision::_roi_align_backward": roi_align.roi_align_backward,
    "detops::multiscale_roi_align": roi_align.multiscale_roi_align,
    "detops::multiscale_roi_align_backward": roi_align.multiscale_roi_align_backward,
    "torchvision::ps_roi_align": roi_align.ps_roi_align,
    "torchvision::_ps_roi_align_backward": roi_align.ps_roi_align_backward,
    "torchvision::roi_pool": roi_pool.roi_pool,
    "torchvision::_roi_pool_backward": roi_pool.roi_pool_backward,
    "torchvision::ps_roi_pool": roi_pool.ps_roi_pool,
    "torchvision::_ps_roi_pool_backward": roi_pool.ps_roi_pool_backward,
    "torchvision::deform_conv2d": deform_conv2d.deform_conv2d,
    "torchvision::_deform_conv2d_backward": deform_conv2d.deform_conv2d_backward,
    "detops::paste_masks": paste_masks.paste_masks,
}

# The ops that add atomically even when torch is asked for deterministic algorithms.
UNORDERED = frozenset(
    f"torchvision::_{op}_backward" for op in ("ps_roi_align", "roi_pool", "ps_roi_pool", "deform_conv2d")
)
