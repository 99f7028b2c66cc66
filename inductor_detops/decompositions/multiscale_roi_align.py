"""RoIAlign in which each RoI names the level of the pyramid that it reads."""

from collections.abc import Sequence

from torch import Tensor

from .roi_align import align, align_backward

_OP = "multiscale_roi_align"


def multiscale_roi_align(
    features: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    return align(_OP, features, rois, levels, scales, (pooled_height, pooled_width), sampling_ratio, aligned)


def multiscale_roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    batch_size: int,
    heights: Sequence[int],
    widths: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
) -> list[Tensor]:
    sizes = list(zip(heights, widths, strict=True))
    return align_backward(_OP, grad, rois, levels, scales, batch_size, sizes, sampling_ratio, aligned)
