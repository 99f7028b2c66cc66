"""Other libraries' detectors with seeded weights, at full size for the benchmark and small for the tests."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import inductor_detops
from inductor_detops.integrations import libraries  # noqa: F401 (they register themselves)
from inductor_detops.integrations.entries import as_detector
from inductor_detops.zoo.seeded import seed_weights

from .inputs import photograph

DETECTRON2 = {
    "Faster R-CNN": "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml",
    "Mask R-CNN": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml",
    "Keypoint R-CNN": "COCO-Keypoints/keypoint_rcnn_R_50_FPN_3x.yaml",
    "Cascade R-CNN": "Misc/cascade_mask_rcnn_R_50_FPN_3x.yaml",
    "RetinaNet": "COCO-Detection/retinanet_R_50_FPN_3x.yaml",
    "Panoptic FPN": "COCO-PanopticSegmentation/panoptic_fpn_R_50_3x.yaml",
    "Rotated Faster R-CNN": "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml",
}
# The model zoo has no config for rotated boxes.
_ROTATED = {
    "ANCHOR_GENERATOR": {"NAME": "RotatedAnchorGenerator", "ANGLES": [[-60, 0, 60]]},
    "PROPOSAL_GENERATOR": {"NAME": "RRPN"},
    "RPN": {"BBOX_REG_WEIGHTS": (1.0,) * 5},
    "ROI_HEADS": {"NAME": "RROIHeads"},
    "ROI_BOX_HEAD": {"POOLER_TYPE": "ROIAlignRotated", "BBOX_REG_WEIGHTS": (10.0, 10.0, 5.0, 5.0, 1.0)},
}
_SMALL_DETECTRON2 = {
    "RESNETS": {"DEPTH": 18, "RES2_OUT_CHANNELS": 64},
    "FPN": {"OUT_CHANNELS": 32},
    "RPN": {"PRE_NMS_TOPK_TEST": 100, "POST_NMS_TOPK_TEST": 50},
    "ROI_BOX_HEAD": {"FC_DIM": 32},
    "ROI_MASK_HEAD": {"NUM_CONV": 1, "CONV_DIM": 16},
    "ROI_KEYPOINT_HEAD": {"CONV_DIMS": (16,)},
    "RETINANET": {"NUM_CONVS": 1, "NUM_CLASSES": 5},
    "SEM_SEG_HEAD": {"CONVS_DIM": 32, "NUM_CLASSES": 4},
}
ULTRALYTICS = {
    "YOLO11n": "yolo11n.yaml",
    "YOLO11n-seg": "yolo11n-seg.yaml",
    "YOLO11n-pose": "yolo11n-pose.yaml",
    "YOLO11n-obb": "yolo11n-obb.yaml",
    "RT-DETR-l": "rtdetr-l.yaml",
}
MMDET = {
    "Faster R-CNN": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "Faster R-CNN, soft-NMS": "faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco.py",
    "Mask R-CNN": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
    "RetinaNet": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "RTMDet": "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
}
TRANSFORMERS = {"DETR": "Detr", "Deformable DETR": "DeformableDetr", "RT-DETR": "RTDetr", "D-FINE": "DFine"}


def detectron2_config(name: str, small: bool = False) -> Any:
    from detectron2 import model_zoo

    config = model_zoo.get_config(DETECTRON2[name])
    config.MODEL.DEVICE, config.MODEL.WEIGHTS = "cpu", ""
    for part, values in [*_ROTATED.items()] * name.startswith("Rotated") + [*_SMALL_DETECTRON2.items()] * small:
        config.MODEL[part].update(values)
    if small:
        config.MODEL.ROI_HEADS.NUM_CLASSES = min(config.MODEL.ROI_HEADS.NUM_CLASSES, 5)
        config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST = 96, 160
        config.TEST.DETECTIONS_PER_IMAGE = 20
    return config


def detectron2_model(name: str, image: Tensor, small: bool = False) -> nn.Module:
    from detectron2.modeling import build_model

    model = build_model(detectron2_config(name, small)).eval()
    seed_weights(as_detector(model), image)
    return model


def mmdet_config(name: str, small: bool = False) -> Any:
    inductor_detops.provide_mmcv_ops()
    import mmdet
    from mmengine import Config

    config = Config.fromfile(Path(mmdet.__file__).parent / ".mim" / "configs" / MMDET[name])
    if small:
        config.test_dataloader.dataset.pipeline[1].scale = (160, 160) if name == "RTMDet" else (160, 96)
    if small and name == "RTMDet":
        config.test_dataloader.dataset.pipeline[2].size = (160, 160)
        config.merge_from_dict({"model.bbox_head.num_classes": 5, "model.test_cfg": {"nms_pre": 50, "max_per_img": 20}})
    elif small:
        narrow = {"in_channels": 32, "feat_channels": 32}
        parts = {"backbone": {"depth": 18}, "neck": {"in_channels": [64, 128, 256, 512], "out_channels": 32}}
        if name == "RetinaNet":
            parts |= {"bbox_head": {**narrow, "stacked_convs": 1, "num_classes": 5}, "test_cfg.max_per_img": 20}
        else:
            parts |= {"rpn_head": narrow, "roi_head.bbox_roi_extractor.out_channels": 32}
            parts |= {"roi_head.bbox_head": {"in_channels": 32, "fc_out_channels": 32, "num_classes": 5}}
            parts |= {"test_cfg": {"rpn": {"nms_pre": 100, "max_per_img": 50}, "rcnn": {"max_per_img": 20}}}
        if name == "Mask R-CNN":
            parts |= {"roi_head.mask_roi_extractor.out_channels": 32}
            parts |= {"roi_head.mask_head": {"in_channels": 32, "conv_out_channels": 16, "num_convs": 1}}
        config.merge_from_dict({f"model.{path}": values for path, values in parts.items()})
    return config


def mmdet_model(name: str, image: Tensor, small: bool = False) -> nn.Module:
    config = mmdet_config(name, small)
    from mmdet.apis import init_detector

    model = init_detector(config, palette="random", device="cpu")
    seed_weights(as_detector(model), image)
    return model


class _OnABatch(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: list[Tensor]) -> Any:
        return self.network(torch.stack(images))


def ultralytics_model(file: str, image: Tensor) -> Any:
    """The sides of ``image`` are multiples of 32."""
    os.environ.setdefault("YOLO_OFFLINE", "1")
    from ultralytics import RTDETR, YOLO

    torch.manual_seed(0)
    model = RTDETR(file) if "rtdetr" in file else YOLO(file)
    seed_weights(_OnABatch(model.model), image)
    return model


def transformers_model(name: str, image: Tensor, small: bool = False) -> nn.Module:
    import transformers

    family, options = TRANSFORMERS[name], {"num_labels": 5 if small else 80}
    is_real_time = family in ("RTDetr", "DFine")
    stages = {"out_indices": [4] if family == "Detr" else [2, 3, 4]}
    if small:
        options |= {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "num_queries": 30}
        stages |= {"embedding_size": 16, "hidden_sizes": [16, 32, 32, 64], "depths": [1] * 4, "layer_type": "basic"}
    if small and is_real_time:
        options |= {"encoder_hidden_dim": 32, "encoder_in_channels": [32, 32, 64], "decoder_in_channels": [32] * 3}
    if small or not is_real_time:
        backbone = transformers.RTDetrResNetConfig if is_real_time else transformers.ResNetConfig
        options["backbone_config"] = backbone(**stages)
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForObjectDetection")(getattr(transformers, f"{family}Config")(**options))
    seed_weights(_OnABatch(model), image)
    return model.eval()


def detector(build: Callable[[Tensor], Any], size: tuple[int, int]) -> nn.Module:
    """It holds the photograph that it was seeded on as ``example``."""
    image = nn.functional.interpolate(photograph()[None], size, mode="bilinear")[0]
    made = as_detector(build(image))
    made.register_buffer("example", image)
    if hasattr(made, "min_score"):
        made.min_score = 0.05  # Most seeded transformers find nothing at the usual 0.5.
    return made


def detectors() -> Iterator[tuple[str, str, Callable[[], nn.Module]]]:
    """Each library's import name, a model's name, and what builds it for the library's usual size of picture."""
    usual, square = (800, 1067), (640, 640)
    for name in DETECTRON2:
        yield "detectron2", name, partial(detector, partial(detectron2_model, name), usual)
    for name, file in ULTRALYTICS.items():
        size = square if "DETR" in name else (480, 640)
        yield "ultralytics", name, partial(detector, partial(ultralytics_model, file), size)
    for name in TRANSFORMERS:
        size = square if name in ("RT-DETR", "D-FINE") else usual
        yield "transformers", name, partial(detector, partial(transformers_model, name), size)
    for name in MMDET:
        yield "mmdet", name, partial(detector, partial(mmdet_model, name), (480, 640) if name == "RTMDet" else usual)
