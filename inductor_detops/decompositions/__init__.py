"""Each op in plain ATen: its readable definition, its portable form and its path on devices without a kernel.

A function takes the arguments of its op's schema, already checked for shape and dtype. None branches on data while it
is traced, so box counts may be symbolic or unbacked. This package imports torch alone.
"""

from collections.abc import Callable
from typing import Any

from . import (
    deform_conv2d,
    heatmap_peaks,
    multiscale_roi_align,
    nms,
    paste_masks,
    ps_roi_align,
    ps_roi_pool,
    roi_align,
    roi_pool,
)

__all__ = ["DECOMPOSITIONS"]

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "torchvision::nms": nms.nms,
    "torchvision::roi_align": roi_align.roi_align,
    "torchvision::_roi_align_backward": roi_align.roi_align_backward,
    "torchvision::roi_pool": roi_pool.roi_pool,
    "torchvision::_roi_pool_backward": roi_pool.roi_pool_backward,
    "torchvision::ps_roi_align": ps_roi_align.ps_roi_align,
    "torchvision::_ps_roi_align_backward": ps_roi_align.ps_roi_align_backward,
    "torchvision::ps_roi_pool": ps_roi_pool.ps_roi_pool,
    "torchvision::_ps_roi_pool_backward": ps_roi_pool.ps_roi_pool_backward,
    "torchvision::deform_conv2d": deform_conv2d.deform_conv2d,
    "torchvision::_deform_conv2d_backward": deform_conv2d.deform_conv2d_backward,
    "detops::batched_nms": nms.batched_nms,
    "detops::nms_padded": nms.nms_padded,
    "detops::multiscale_roi_align": multiscale_roi_align.multiscale_roi_align,
    "detops::multiscale_roi_align_backward": multiscale_roi_align.multiscale_roi_align_backward,
    "detops::paste_masks": paste_masks.paste_masks,
    "detops::heatmap_peaks": heatmap_peaks.heatmap_peaks,
}
