"""Importing this registers every integration that the package has. It imports no library but torchvision."""

from . import detectron2, mmcv, mmdet, torchvision, transformers, ultralytics  # noqa: F401
