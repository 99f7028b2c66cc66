"""RoIAlign of rotated boxes, on one map or a pyramid."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair

from . import pyramids
from .angles import in_degrees
from .checks import check_rois
from .definition import OpDefinition

_OP, _FILE = "roi_align_rotated", "rotated_roi_align"


def roi_align_rotated(
    input: Tensor | Sequence[Tensor],
    rois: Tensor,
    output_size: int | tuple[int, int],
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int = 0,
    *,
    levels: Tensor | None = None,
    aligned: bool = True,
    radians: bool = False,
    clockwise: bool = False,
) -> Tensor:
    """Pools each rotated RoI to [C, *output_size], as detectron2 and mmcv do. It has a gradient for ``input``.

    Args:
        input: [N,C,H,W], or a list of such maps.
        rois: [K,6], as the image's index, centre x, centre y, width, height and degrees anticlockwise.
        output_size: The number of bins down and across.
        spatial_scale: The size of the map over that of the image, or a list with one for each map.
        sampling_ratio: The samples along each side of a bin. With 0 they are about a pixel of the map apart.
        levels: int64 [K], for a list of maps: the one that each RoI reads. A RoI that names none gives zeros.
        aligned: As in torchvision's ``roi_align``. detectron2 always is.
        radians: The angles are in radians, as mmcv's are.
        clockwise: The angles are clockwise.
    """
    features = [input] if isinstance(input, Tensor) else list(input)
    scales = list(spatial_scale) if isinstance(spatial_scale, Sequence) else [spatial_scale]
    if not isinstance(rois, Tensor):
        raise TypeError(f"{_OP}: rois must be one [K,6] tensor, with the image's index first in each row.")
    check_rois(_OP, rois, True)
    if levels is None and len(features) > 1:
        raise ValueError(f"{_OP}: input is a list of {len(features)} maps, so levels must name one for each RoI.")
    if len(scales) != len(features):
        raise ValueError(f"{_OP}: input has {len(features)} maps, but spatial_scale has {len(scales)} entries.")
    levels = rois.new_zeros(rois.shape[:1], dtype=torch.int64) if levels is None else levels
    rois = in_degrees(rois, radians, clockwise)
    return torch.ops.detops.roi_align_rotated(
        features, rois, levels, scales, *_pair(output_size), sampling_ratio, aligned
    )


_define = functools.partial(OpDefinition, decomposition=_FILE, header=f"{_FILE}.h", triton=_FILE)
_forward, _backward = pyramids.shared_fields(_OP, rotated=True)
OPS = (
    _define(
        name="detops::roi_align_rotated",
        schema="(Tensor[] features, Tensor rois, Tensor levels, float[] scales, SymInt pooled_height, "
        "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor",
        onnx_decomposes=True,
        **_forward,
    ),
    _define(
        name="detops::roi_align_rotated_backward",
        schema="(Tensor grad, Tensor rois, Tensor levels, float[] scales, SymInt batch_size, SymInt[] heights, "
        "SymInt[] widths, int sampling_ratio, bool aligned) -> Tensor[]",
        triton_is_deterministic=False,
        **_backward,
    ),
)
