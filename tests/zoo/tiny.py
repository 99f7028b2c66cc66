"""A Mask R-CNN small enough to build and run in milliseconds."""

from importlib import resources

import torch.nn.functional as F
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from inductor_detops.zoo.pictures import load_picture


def photograph(height=96, width=128):
    image = load_picture(resources.files("skimage.data") / "astronaut.png")
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def tiny_mask_rcnn(num_classes=4):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.ReLU())
    backbone.out_channels = 8
    return MaskRCNN(
        backbone,
        min_size=96,
        max_size=128,
        rpn_anchor_generator=AnchorGenerator(((24, 48),), ((1.0,),)),
        rpn_post_nms_top_n_test=30,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=TwoMLPHead(8 * 3 * 3, 16),
        box_predictor=FastRCNNPredictor(16, num_classes),
        box_detections_per_img=12,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 14, 2),
        mask_head=MaskRCNNHeads(8, [8], 1),
        mask_predictor=MaskRCNNPredictor(8, 8, num_classes),
    ).eval()
