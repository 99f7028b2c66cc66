"""Keypoints from heatmaps without a loop over the detections, and their loss without a branch for none."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import roi_heads

from ..heatmaps import locate_peaks
from .library import DETECTION, stand_in


@stand_in(f"{DETECTION}.roi_heads:heatmaps_to_keypoints", "eb2944779937")
def heatmaps_to_keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    points, scores = locate_peaks(maps, rois)
    return F.pad(points, (0, 1), value=1).float(), scores.float()


@stand_in(f"{DETECTION}.roi_heads:keypointrcnn_loss", "30f1e1bdd6ce", keeps=("keypoints_to_heatmap",))
def keypointrcnn_loss(
    logits: Tensor, proposals: list[Tensor], keypoints: list[Tensor], matches: list[Tensor]
) -> Tensor:
    if logits.shape[2] != logits.shape[3]:
        raise ValueError(f"Keypoint heatmaps must be square, but are {logits.shape[2]}×{logits.shape[3]}.")
    located = [
        roi_heads.keypoints_to_heatmap(points[rows], boxes, logits.shape[2])
        for boxes, points, rows in zip(proposals, keypoints, matches, strict=True)
    ]
    cells = torch.cat([cells for cells, _ in located]).flatten()
    valid = torch.cat([valid for _, valid in located]).flatten().bool()
    losses = F.cross_entropy(logits.flatten(2).flatten(0, 1), cells, reduction="none")
    return torch.where(valid, losses, 0).sum() / valid.sum().clamp(min=1)
