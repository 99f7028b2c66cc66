"""Position-sensitive average pooling."""

from .roi import define_roi_op

# torchvision's backward kernel spreads gradient onto the map's last row and column, which its forward never reads.
DEFINITIONS = define_roi_op(
    "ps_roi_pool", index="channel_mapping", position_sensitive=True, stock_backward_is_wrong=True
)
