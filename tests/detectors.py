"""Small detectors with torchvision's own classes, and photographs to run them on."""

import functools

import skimage.data
import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from inductor_detops.zoo.agreement import compare_detections
from inductor_detops.zoo.seeded import seed_weights

WIDTH, CLASSES = 16, 5


@functools.cache
def photograph(name="astronaut", size=None):
    image = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1).float() / 255
    return nn.functional.interpolate(image[None], size, mode="area")[0].contiguous() if size else image.contiguous()


def small_pyramid(**options):
    """Four levels at strides 4 to 32, as ResNet's."""
    stages = {
        f"stage{i}": Conv2dNormActivation(inputs, WIDTH, stride=2, norm_layer=FrozenBatchNorm2d)
        for i, inputs in enumerate([3, WIDTH, WIDTH, WIDTH, WIDTH])
    }
    levels = {f"stage{i + 1}": str(i) for i in range(4)}
    return BackboneWithFPN(nn.ModuleDict(stages), levels, [WIDTH] * 4, WIDTH, **options)


def rcnn_parts():
    return {
        "min_size": 224,
        "max_size": 320,
        "rpn_anchor_generator": AnchorGenerator(((16,), (32,), (64,), (128,), (256,)), ((0.5, 1.0, 2.0),) * 5),
        "rpn_pre_nms_top_n_test": 100,
        "rpn_post_nms_top_n_test": 60,
        "box_head": TwoMLPHead(WIDTH * 49, 32),
        "box_predictor": FastRCNNPredictor(32, CLASSES),
        "box_detections_per_img": 20,
    }


def small_mask_rcnn(**options):
    heads = {"mask_head": MaskRCNNHeads(WIDTH, [WIDTH], 1), "mask_predictor": MaskRCNNPredictor(WIDTH, WIDTH, CLASSES)}
    return seed_weights(MaskRCNN(small_pyramid(), **{**rcnn_parts(), **heads, **options}).eval(), photograph())


def assert_same_detections(actual, expected):
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected, strict=True):
        agreement = compare_detections(wanted, found)
        assert agreement.agrees, str(agreement)
