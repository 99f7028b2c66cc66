"""Schemas, argument checks, fake kernels and derivatives. Importing this defines the ``detops::`` ops."""

import contextlib

from . import checked_boxes  # noqa: F401
from .nms import nms_padded
from .registration import define_own_ops

__all__ = ["nms_padded"]

# Eager calls use torchvision's kernels if it is installed, and the decompositions if not.
with contextlib.suppress(ImportError):
    import torchvision  # noqa: F401

define_own_ops()
