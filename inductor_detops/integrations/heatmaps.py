"""Keypoints from heatmaps, without a loop over the detections."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.precision import widen


def locate_peaks(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """Each of the ``[N,K,H,W]`` maps is resized bicubically to its box. Its peak's place, ``[N,K,2]``, and height."""
    rois = widen(rois)
    sides = (rois[:, 2:] - rois[:, :2]).clamp(min=1)
    pixels = sides.ceil()
    centres = torch.ops.detops.heatmap_peaks(maps.detach(), pixels.detach()) + 0.5
    points = centres * (sides / pixels)[:, None] + rois[:, None, :2]
    # Sampling the height here keeps it differentiable.
    grid = (2 * centres / pixels[:, None] - 1).reshape(-1, 1, 1, 2)
    planes = maps.to(grid.dtype).flatten(0, 1)[:, None]
    heights = F.grid_sample(planes, grid, mode="bicubic", padding_mode="border", align_corners=False)
    return points, heights.reshape(maps.shape[:2])
