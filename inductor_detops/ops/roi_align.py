"""RoIAlign on one feature map."""

from .roi import define_roi_op

DEFINITIONS = define_roi_op("roi_align")
