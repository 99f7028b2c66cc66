"""Position-sensitive RoIAlign."""

from .roi import define_roi_op

DEFINITIONS = define_roi_op("ps_roi_align", index="channel_mapping", position_sensitive=True)
