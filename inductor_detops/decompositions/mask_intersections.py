"""How many pixels each two masks share."""

from torch import Tensor

from .precision import matmul


def mask_intersections(masks: Tensor) -> Tensor:
    """fp32 counts exactly to 2²⁴."""
    return matmul(masks.float(), masks.float().T).long()
