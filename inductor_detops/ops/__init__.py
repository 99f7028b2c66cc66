"""Each op's one definition. Importing this defines the ``detops::`` ops, and changes nothing else."""

import contextlib

from . import checked_boxes, deform_conv2d, fakes_only, heatmap_peaks, multiscale_roi_align, nms, paste_masks, roi
from .nms import nms_padded
from .registration import register_op

__all__ = ["nms_padded"]

# Eager calls use torchvision's kernels if it is installed, and the decompositions if not.
with contextlib.suppress(ImportError):
    import torchvision

for _module in (nms, roi, multiscale_roi_align, deform_conv2d, paste_masks, heatmap_peaks, fakes_only):
    for _definition in _module.OPS:
        register_op(_definition)
