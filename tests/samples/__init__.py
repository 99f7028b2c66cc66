"""The one table of ops and their samples, which every kind of test walks.

Importing it and drawing samples needs torch alone; ``.op`` and ``.reference`` load torchvision on first use.
"""

from . import (
    deform_attn,
    deform_conv2d,
    heatmap_peaks,
    multiscale_roi_align,
    nms,
    nms_variants,
    paste_masks,
    roi,
    rotated,
    rotated_roi_align,
)
from .table import DTYPES, OpInfo, assert_matches

__all__ = ["DTYPES", "OPS", "OPS_BY_NAME", "OpInfo", "assert_matches"]

OPS = (*nms.OPS, *roi.OPS, *multiscale_roi_align.OPS, *deform_conv2d.OPS, *paste_masks.OPS, *heatmap_peaks.OPS)
OPS += (*rotated.OPS, *rotated_roi_align.OPS, *nms_variants.OPS, *deform_attn.OPS)
OPS_BY_NAME = {entry.name: entry for entry in OPS}
