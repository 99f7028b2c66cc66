"""detectron2's models as detectors of pictures, and its predictor as something to compile."""

import copy
from typing import Any

from torch import Tensor
from torchvision.ops import box_convert

from ..entries import Compile, Detections, LibraryDetector, Resize, adapts, compile_entry, compiles
from .library import MODELING
from .panoptic import is_plain_panoptic, unmerged

_PREDICTOR = "detectron2.engine.defaults:DefaultPredictor"


@compiles(_PREDICTOR)
def compile_predictor(predictor: Any, compile: Compile) -> Any:
    compiled = copy.copy(predictor)
    compiled.model = compile_entry(predictor.model, compile)
    # With the prefix that `torch.compile` gives the names, a checkpointer would load nothing and only log that.
    vars(compiled.model).update(state_dict=predictor.model.state_dict, load_state_dict=predictor.model.load_state_dict)
    return compiled


@adapts(f"{MODELING}.meta_arch.rcnn:GeneralizedRCNN", f"{MODELING}.meta_arch.dense_detector:DenseDetector")
class Detectron2Detector(LibraryDetector):
    """Of Panoptic FPN it gives the instances alone."""

    needs_strict_export = True

    def __init__(self, model: Any, config: Any = None) -> None:
        super().__init__()
        self.model, self.training = getattr(model, "_orig_mod", model), model.training
        self.skips_merging = is_plain_panoptic(self.model)
        self.is_rgb = (config.INPUT.FORMAT if config else getattr(model, "input_format", None)) == "RGB"
        if config and config.INPUT.MIN_SIZE_TEST:
            self.resize = Resize(config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST, keeps_ratio=True)
        if config and config.DATASETS.TEST:
            from detectron2.data import MetadataCatalog

            self.categories = MetadataCatalog.get(config.DATASETS.TEST[0]).get("thing_classes", ())

    def forward(self, images: list[Tensor]) -> list[Detections]:
        records = [{"image": (image if self.is_rgb else image.flip(0)) * 255} for image in images]
        found = unmerged(self.model, records) if self.skips_merging else self.model(records)
        return [detections_of(each["instances"]) for each in found]


@adapts(_PREDICTOR)
def from_predictor(predictor: Any) -> LibraryDetector:
    return Detectron2Detector(predictor.model, predictor.cfg)


def detections_of(instances: Any) -> Detections:
    found = {"boxes": instances.pred_boxes.tensor, "scores": instances.scores, "labels": instances.pred_classes}
    if found["boxes"].shape[1] == 5:
        found |= {"rotated_boxes": found["boxes"], "boxes": box_convert(found["boxes"][:, :4], "cxcywh", "xyxy")}
    if instances.has("pred_masks"):
        found["masks"] = instances.pred_masks[:, None]
    if instances.has("pred_keypoints"):
        found["keypoints"] = instances.pred_keypoints
    return found
