"""Images of any size with one compilation: their padding, and the grids of anchors on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..input_sizes import declare_varying_records
from ..sizes import pad_to_multiple
from .library import MODELING, stand_in


@stand_in(f"{MODELING}.meta_arch.rcnn:GeneralizedRCNN.preprocess_image")
@stand_in(f"{MODELING}.meta_arch.dense_detector:DenseDetector.preprocess_image")
def preprocess_image(original: Callable[..., Any], self: Any, batched_inputs: list[dict[str, Any]]) -> Any:
    declare_varying_records(batched_inputs)
    return original(self, batched_inputs)


@stand_in("detectron2.structures.image_list:ImageList.from_tensors", "47a23fc832ae")
def from_tensors(
    original: Callable[..., Any], tensors: Any, size_divisibility: int, pad_value: float, padding_constraints: Any
) -> Any:
    from detectron2.structures.image_list import ImageList

    constraints = padding_constraints or {}
    is_list = isinstance(tensors, list | tuple) and len(tensors) > 0
    alike = is_list and all([isinstance(x, Tensor) and x.shape[:-2] == tensors[0].shape[:-2] for x in tensors])  # noqa: C419
    if not alike or constraints.get("square_size", 0) > 0:
        return original(tensors, size_divisibility, pad_value, padding_constraints)
    multiple = max(constraints.get("size_divisibility", size_divisibility), 1)
    batch = pad_to_multiple([x.to(tensors[0]) for x in tensors], multiple, pad_value)
    return ImageList(batch, [tuple(x.shape[-2:]) for x in tensors])


@stand_in(f"{MODELING}.anchor_generator:_create_grid_offsets", "fdc40958b799")
def grid_offsets(size: Any, stride: int, offset: float, like: Tensor) -> tuple[Tensor, Tensor]:
    y, x = [(torch.arange(cells, device=like.device).float() + offset) * stride for cells in size]
    return x.expand(*size).flatten(), y[:, None].expand(*size).flatten()
