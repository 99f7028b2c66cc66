"""Trace-time stand-ins for the torchvision Python that cannot be traced, or traces badly."""

from ..registry import Registry
from . import anchors, box_coder, detectors, keypoints, masks, matching, nms, pooling, sampling, ssd, transform
from .stand_in import StandIn, install_stand_in

_MODULES = (detectors, transform, anchors, box_coder, nms, pooling, masks, keypoints, ssd, matching, sampling)
STAND_INS: tuple[StandIn, ...] = tuple(stand_in for module in _MODULES for stand_in in module.STAND_INS)


def install(registry: Registry) -> None:
    for stand_in in STAND_INS:
        install_stand_in(registry, stand_in)
