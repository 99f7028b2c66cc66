"""How many pixels each two masks share, for Matrix NMS."""

import torch
from torch import Tensor

from .checks import check_dtype, check_shape
from .definition import OpDefinition, Policy

_OP = "mask_intersections"


def _check(masks: Tensor) -> None:
    check_shape(_OP, "masks", masks, ("N", "H×W"))
    check_dtype(_OP, "masks", masks, torch.bool)


OPS = (
    OpDefinition(
        name="detops::mask_intersections",
        schema="(Tensor masks) -> Tensor",
        check=_check,
        fake=lambda masks: masks.new_empty(masks.shape[0], masks.shape[0], dtype=torch.int64),
        policy=Policy(indices=("masks",)),
        sample=lambda scene: (scene.maps(4, 5 * scene.size.masks)[0].flatten(1) > 0,),
        decomposition=_OP,
        header=f"{_OP}.h",
        triton=_OP,
        onnx_decomposes=True,
    ),
)
