"""detectron2's R-CNNs, RetinaNet and Panoptic FPN."""

from . import detector, inputs, outputs, panoptic, pooling, rotated, selection, structures
