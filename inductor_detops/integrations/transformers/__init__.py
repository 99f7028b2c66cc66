"""The detection transformers of ``transformers``: DETR, Deformable DETR, RT-DETR and D-FINE."""

from . import detector, processors
