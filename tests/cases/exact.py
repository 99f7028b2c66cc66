"""The IoU of rotated boxes from shapely's polygons."""

import numpy as np
import shapely
import torch

from tests.samples.rotated import corners


def exact_iou(first, second):
    """Of the boxes in each row, about the second one's centre."""
    first, second = first.double().clone(), second.double().clone()
    first[:, :2] -= second[:, :2]
    second[:, :2] = 0
    a, b = (shapely.polygons(np.array([corners(*box) for box in boxes.tolist()])) for boxes in (first, second))
    both = shapely.area(shapely.intersection(a, b))
    return torch.from_numpy(both / (shapely.area(a) + shapely.area(b) - both))
