"""Ultralytics' YOLO models for detection, segmentation, poses and oriented boxes, and its RT-DETR."""

from . import detector, heads, masks, predicting, suppression
