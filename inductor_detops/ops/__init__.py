"""Each op's one definition. Importing this defines the ``detops::`` ops, and changes nothing else."""

import contextlib

from . import (
    checked_boxes,
    deform_attn,
    deform_conv2d,
    fakes_only,
    heatmap_peaks,
    int8,
    mask_intersections,
    multiscale_roi_align,
    nms,
    parallel_nms,
    paste_masks,
    roi,
    rotated_iou,
    rotated_nms,
    rotated_roi_align,
    soft_nms_scores,
)
from .deform_attn import ms_deform_attn
from .nms import nms_padded
from .parallel_nms import fast_nms, matrix_nms
from .registration import register_op
from .rotated_iou import box_iou_rotated
from .rotated_nms import nms_rotated, nms_rotated_padded
from .rotated_roi_align import roi_align_rotated
from .soft_nms_scores import soft_nms

__all__ = [
    "box_iou_rotated",
    "fast_nms",
    "matrix_nms",
    "ms_deform_attn",
    "nms_padded",
    "nms_rotated",
    "nms_rotated_padded",
    "roi_align_rotated",
    "soft_nms",
]

# Eager calls use torchvision's kernels if it is installed, and the decompositions if not.
with contextlib.suppress(ImportError):
    import torchvision

for _module in (
    *(nms, roi, multiscale_roi_align, deform_conv2d, paste_masks, heatmap_peaks, int8, fakes_only),
    *(rotated_iou, rotated_nms, rotated_roi_align, soft_nms_scores, parallel_nms, mask_intersections, deform_attn),
):
    for _definition in _module.OPS:
        register_op(_definition)
