"""Ultralytics' models as detectors of pictures, with the thresholds that ``predict`` would use."""

import copy
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert, clip_boxes_to_image

from ..entries import Detections, LibraryDetector, Resize, adapts
from ..sizes import pad_to_multiple
from .library import MODEL
from .predicting import with_masks

_GREY = 114 / 255  # What a letterbox is filled with.
_TASKS = ("detect", "segment", "pose", "obb")


@adapts(MODEL)
class UltralyticsDetector(LibraryDetector):
    """Oriented boxes are ``rotated_boxes``, as x, y, width, height and radians. ``boxes`` then holds each unturned."""

    crops_masks = True

    def __init__(self, model: Any) -> None:
        from ultralytics.cfg import get_cfg
        from ultralytics.nn.tasks import RTDETRDetectionModel

        super().__init__()
        if model.task not in _TASKS or not isinstance(model.model, torch.nn.Module):
            raise TypeError(f"The Ultralytics model must have PyTorch weights, and one of the tasks {_TASKS}.")
        options = get_cfg(overrides=model.overrides)
        network: Any = copy.deepcopy(model.model).eval()
        if hasattr(network, "end2end"):
            network.end2end = options.nms is False  # The choice between two heads, which fusing makes final.
        self.network = network.fuse(verbose=False).float().requires_grad_(False)
        if getattr(network, "end2end", False):
            network.set_head_attr(max_det=max(options.max_det, 300), agnostic_nms=options.agnostic_nms)
        self.task, self.categories = model.task, list(model.names.values())
        self.conf, self.iou = 0.25 if options.conf is None else options.conf, options.iou
        self.filters = options.classes, options.agnostic_nms
        self.max_det, self.stride = options.max_det, max(int(self.network.stride.max()), 32)
        self.is_detr = self.needs_fixed_size = isinstance(self.network, RTDETRDetectionModel)
        self.end2end = self.is_detr or bool(getattr(self.network, "end2end", False))
        side = options.imgsz if isinstance(options.imgsz, int) else max(options.imgsz)
        self.resize = Resize(side, side, keeps_ratio=not self.is_detr)
        self.eval()

    def __setstate__(self, state: dict[str, Any]) -> None:
        import_module("ultralytics.utils.nms")  # Its stand-in is missed if it is first imported while tracing.
        super().__setstate__(state)

    def forward(self, images: list[Tensor]) -> list[Detections]:
        from ultralytics.utils import nms

        batch = pad_to_multiple(images, self.stride, _GREY)
        predictions = self.network(batch)[0]
        count = 0 if self.task == "detect" else len(self.categories)
        options = {"max_det": self.max_det, "nc": count, "rotated": self.task == "obb", "end2end": self.end2end}
        rows = nms.non_max_suppression(predictions, self.conf, self.iou, *self.filters, **options)
        masks = None
        if self.task == "segment":
            rows, _, masks = with_masks(rows, predictions[1], batch.shape[2:])
        found = [self._detections(each, image, batch) for each, image in zip(rows, images, strict=True)]
        for each, planes, image in zip(found, masks or (), images, strict=False):
            each["masks"] = planes[:, None, : image.shape[1], : image.shape[2]].bool()
        return found

    def _detections(self, rows: Tensor, image: Tensor, batch: Tensor) -> Detections:
        boxes, more = rows[:, :4], {}
        if self.task == "obb":
            more["rotated_boxes"] = torch.cat([boxes, rows[:, -1:]], 1)
        if self.task == "pose":
            points = rows[:, 6:].unflatten(1, tuple(self.network.model[-1].kpt_shape))
            more["keypoints"] = torch.nn.functional.pad(points, (0, 3 - points.shape[2]), value=1)
        if self.is_detr:
            boxes = torch.stack([boxes[:, i] * batch.shape[3 - i % 2] for i in range(4)], 1)
        if self.is_detr or self.task == "obb":
            boxes = box_convert(boxes, "cxcywh", "xyxy")
        else:
            boxes = clip_boxes_to_image(boxes, image.shape[1:])
        return {"boxes": boxes, "scores": rows[:, 4].clone(), "labels": rows[:, 5].long(), **more}
