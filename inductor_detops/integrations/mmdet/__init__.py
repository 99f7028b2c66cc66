"""MMDetection's single-stage detectors, and its Faster and Mask R-CNN."""

from . import detector, pooling, predicting
