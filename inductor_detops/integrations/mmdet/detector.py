"""MMDetection's models as detectors of pictures."""

from typing import Any

import torch
from torch import Tensor

from ..._compat.dynamo import is_tracing_here
from ..._core import scope
from ..entries import Detections, LibraryDetector, Resize, adapts
from ..sizes import pad_to_multiple
from .heads import Fields, Frame, detect
from .known import DETECTOR, watch
from .predicting import uncompiled


@adapts(DETECTOR)
class MMDetector(LibraryDetector):
    needs_strict_export = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model = uncompiled(model)
        self.categories, self.configs = getattr(model, "dataset_meta", {}).get("classes", ()), watch(model)()
        steps = model.cfg.test_dataloader.dataset.pipeline if hasattr(model, "cfg") else ()
        resize: Any = next((step for step in steps if str(step["type"]).endswith("Resize")), {})
        if scale := resize.get("scale"):
            self.resize = (
                Resize(min(scale), max(scale), True) if resize.get("keep_ratio") else Resize(scale[1], scale[0], False)
            )
        # RTMDet pads in its pipeline instead, to a size that its neck takes.
        pads = any(str(step["type"]).endswith("Pad") for step in steps)
        self.multiple = max(model.data_preprocessor.pad_size_divisor, 32 if pads else 1)
        self.training = model.training

    def forward(self, images: list[Tensor]) -> list[Detections]:
        prepare = self.model.data_preprocessor
        images = [(image if prepare._channel_conversion else image.flip(0)) * 255 for image in images]
        images = [(image - prepare.mean) / prepare.std for image in images] if prepare._enable_normalize else images
        batch = pad_to_multiple(images, self.multiple, prepare.pad_value)
        sizes = [list(image.shape[1:]) for image in images]
        if self.configs is not None and is_tracing_here() and scope.is_active():
            frames = [Frame(size, size, torch.ones(2, dtype=torch.float64)) for size in sizes]
            return [detections_of(each) for each in detect(self.model, batch, frames, self.configs)]
        from mmdet.structures import DetDataSample

        metas = [{"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)} for size in map(tuple, sizes)]
        samples = [DetDataSample(metainfo={**meta, "batch_input_shape": tuple(batch.shape[2:])}) for meta in metas]
        return [detections_of(dict(each.pred_instances.items())) for each in self.model(batch, samples, mode="predict")]


def detections_of(fields: Fields) -> Detections:
    found = {"boxes": fields["bboxes"].clone(), "scores": fields["scores"].clone(), "labels": fields["labels"]}
    return {**found, "masks": fields["masks"][:, None]} if "masks" in fields else found
