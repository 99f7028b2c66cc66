"""The peak of each heatmap after a bicubic resize to its detection's size.

``maps`` is [N,K,H,W] and ``sizes`` is [N,2], a width and a height in whole pixels. The result is [N,K,2], x and y.
"""

import torch
from torch import Tensor

from .checks import check_at_least, check_floating, check_same_device, check_shape
from .definition import OpDefinition, Policy

_OP = "heatmap_peaks"


def _check(maps: Tensor, sizes: Tensor) -> None:
    check_shape(_OP, "maps", maps, ("N", "K", "H", "W"))
    check_shape(_OP, "sizes", sizes, (maps.shape[0], 2), ": a width and a height for each detection")
    check_floating(_OP, maps=maps, sizes=sizes)
    check_same_device(_OP, maps=maps, sizes=sizes)
    check_at_least(_OP, 1, **{"the height of maps": maps.shape[2], "the width of maps": maps.shape[3]})


OPS = (
    OpDefinition(
        name="detops::heatmap_peaks",
        schema="(Tensor maps, Tensor sizes) -> Tensor",
        check=_check,
        fake=lambda maps, sizes: maps.new_empty(*maps.shape[:2], 2, dtype=torch.int64),
        policy=Policy(geometry=("sizes",), features=("maps",)),
        sample=lambda scene: (scene.normal(scene.size.masks, 17, 56, 56), scene.sides(scene.size.masks).ceil()),
        decomposition=_OP,
        cpp=_OP,
        triton=_OP,
        onnx=_OP,
    ),
)
