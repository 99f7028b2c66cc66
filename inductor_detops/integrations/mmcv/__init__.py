"""The ops of mmcv that MMDetection's usual detectors call."""

from . import ops
