"""A detector as an ``ExportedProgram`` for images of any height and width."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ..activation import enable

SMALLEST_SIDE, LARGEST_SIDE = 2, 32768


def export(model: nn.Module, images: Sequence[Tensor]) -> ExportedProgram:
    """Exports a detector for as many images as ``images`` holds, each of any height and width."""
    examples = [image.detach().clone(memory_format=torch.contiguous_format) for image in images]
    sides = [
        {axis: Dim(f"{name}{i}", min=SMALLEST_SIDE, max=LARGEST_SIDE) for axis, name in ((1, "height"), (2, "width"))}
        for i in range(len(examples))
    ]
    with enable(), torch.no_grad():
        return torch.export.export(model, (examples,), dynamic_shapes=(sides,))
