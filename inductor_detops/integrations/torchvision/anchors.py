"""Anchors in fp32. torchvision makes them in the dtype of the first feature map, whose values it does not read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.precision import widen
from .library import DETECTION, stand_in


@stand_in(f"{DETECTION}.anchor_utils:DefaultBoxGenerator.forward")
def in_fp32(original: Callable[..., list[Tensor]], self: Any, images: Any, feature_maps: list[Tensor]) -> list[Tensor]:
    return original(self, images, [widen(feature_maps[0]), *feature_maps[1:]])


@stand_in(f"{DETECTION}.anchor_utils:AnchorGenerator.forward")
def anchor_generator(
    original: Callable[..., list[Tensor]], self: Any, images: Any, feature_maps: list[Tensor]
) -> list[Tensor]:
    # The generator stores its cell anchors again in each call's dtype. A module that changes is compiled again, so
    # only a move to another device is kept.
    cell_anchors = self.cell_anchors
    anchors = in_fp32(original, self, images, feature_maps)
    if self.cell_anchors is not cell_anchors and cell_anchors and cell_anchors[0].device == feature_maps[0].device:
        self.cell_anchors = cell_anchors
    return anchors


@stand_in(f"{DETECTION}.anchor_utils:AnchorGenerator.set_cell_anchors")
def set_cell_anchors(original: Callable[..., None], self: Any, dtype: torch.dtype, device: torch.device) -> None:
    # Strict export warns of any assignment to a module, even of the same tensors.
    if any([anchors.dtype != dtype or anchors.device != device for anchors in self.cell_anchors]):  # noqa: C419
        original(self, dtype, device)
