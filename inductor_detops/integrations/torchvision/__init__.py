"""torchvision's detectors, and the Python of ``torchvision.ops``."""

from . import (
    anchors,
    box_coder,
    box_helpers,
    detectors,
    keypoints,
    masks,
    matching,
    nms,
    pooling,
    sampling,
    ssd,
    transform,
)
