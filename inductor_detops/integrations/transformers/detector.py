"""A model and its image processor as a detector of pictures."""

from typing import Any

import torch
from torch import Tensor

from ..entries import Detections, LibraryDetector, Resize, adapts
from ..sizes import on_host, pad_to_multiple
from .processors import MODELS

_PROCESSORS = {
    "detr": "DetrImageProcessor",
    "deformable_detr": "DeformableDetrImageProcessor",
    "rt_detr": "RTDetrImageProcessor",
    "d_fine": "RTDetrImageProcessor",
}


@adapts(
    f"{MODELS}.detr.modeling_detr:DetrForObjectDetection",
    f"{MODELS}.deformable_detr.modeling_deformable_detr:DeformableDetrForObjectDetection",
    f"{MODELS}.rt_detr.modeling_rt_detr:RTDetrForObjectDetection",
    f"{MODELS}.d_fine.modeling_d_fine:DFineForObjectDetection",
)
class TransformersDetector(LibraryDetector):
    """With no ``processor``, it uses the family's own with its defaults."""

    needs_fixed_size = True  # Their attention branches on the number of cells in a map.

    def __init__(self, model: Any, processor: Any = None, min_score: float = 0.5) -> None:
        import transformers

        super().__init__()
        self.model, self.min_score = model, min_score
        self.processor = processor or getattr(transformers, _PROCESSORS[model.config.model_type])()
        labels = model.config.id2label
        self.categories = [labels.get(index, str(index)) for index in range(max(labels) + 1)]
        statistics = (self.processor.image_mean, self.processor.image_std) if self.processor.do_normalize else (0, 1)
        self.mean: Tensor
        self.std: Tensor
        for name, values in zip(("mean", "std"), statistics, strict=True):
            self.register_buffer(name, torch.tensor(values, device=model.device).float().reshape(-1, 1, 1))
        size = self.processor.size
        if size.get("height"):
            self.resize = Resize(size["height"], size["width"], keeps_ratio=False)
        elif short := size.get("shortest_edge") or size.get("max_height"):
            self.resize = Resize(short, size.get("longest_edge") or size.get("max_width") or 2**31, keeps_ratio=True)
        self.training = model.training

    def forward(self, images: list[Tensor]) -> list[Detections]:
        images = [(image - self.mean) / self.std for image in images]
        sizes = torch.stack([on_host(list(image.shape[1:])) for image in images])
        if len(images) == 1:
            outputs = self.model(pixel_values=images[0][None])
        else:
            mask = pad_to_multiple([torch.ones_like(image[0], dtype=torch.int64) for image in images], 1)
            outputs = self.model(pixel_values=pad_to_multiple(images, 1), pixel_mask=mask)
        return self.processor.post_process_object_detection(outputs, self.min_score, sizes)
