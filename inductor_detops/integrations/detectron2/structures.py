"""``Boxes`` on a number of rows that depends on data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...decompositions.tracing import assert_all
from .library import stand_in

BOXES = "detectron2.structures.boxes:Boxes"


@stand_in(f"{BOXES}.__init__", "708643c72d32")
def init(original: Callable[..., None], self: Any, tensor: Any) -> None:
    if isinstance(tensor, Tensor) and tensor.dim() == 2 and tensor.shape[1] == 4:
        self.tensor = tensor.float()
    else:
        original(self, tensor)


@stand_in(f"{BOXES}.clip", "5bb9e34feebe")
def clip(self: Any, box_size: Any) -> None:
    # Dynamo would turn detectron2's `assert` into a throw inside a kernel.
    assert_all(self.tensor.isfinite(), "Boxes.clip: a box has a corner that is infinite or NaN.")
    corners = self.tensor.clamp(min=0).unbind(1)
    self.tensor = torch.stack([corner.clamp(max=box_size[1 - i % 2]) for i, corner in enumerate(corners)], 1)
