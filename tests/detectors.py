"""Small detectors with torchvision's own classes, and photographs to run them on."""

import functools

import skimage.data
import torch
from torch import nn
from torchvision.models.detection import FCOS, FasterRCNN, KeypointRCNN, MaskRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.ssd import SSD
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from inductor_detops.zoo.agreement import compare_detections
from inductor_detops.zoo.seeded import seed_weights
from tests.compiling import no_eager_kernels

WIDTH, CLASSES, KEYPOINTS = 16, 5, 3
SIZES = [(200, 300), (300, 200), (64, 65), (100, 600), (480, 640), (333, 333), (601, 97), (427, 640)]


@functools.cache
def photograph(name="astronaut", size=None):
    image = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1).float() / 255
    return (
        nn.functional.interpolate(image[None], size, mode="area")[0].contiguous().clone()
        if size
        else image.contiguous()
    )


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


def _seeded(model):
    return seed_weights(model.eval(), photograph())


def small_faster_rcnn(**options):
    return _seeded(FasterRCNN(small_pyramid(), **{**rcnn_parts(), **options}))


def small_mask_rcnn(**options):
    heads = {"mask_head": MaskRCNNHeads(WIDTH, [WIDTH], 1), "mask_predictor": MaskRCNNPredictor(WIDTH, WIDTH, CLASSES)}
    return _seeded(MaskRCNN(small_pyramid(), **{**rcnn_parts(), **heads, **options}))


def small_keypoint_rcnn(**options):
    heads = {
        "keypoint_head": KeypointRCNNHeads(WIDTH, [WIDTH]),
        "keypoint_predictor": KeypointRCNNPredictor(WIDTH, KEYPOINTS),
    }
    return _seeded(KeypointRCNN(small_pyramid(), **{**rcnn_parts(), **heads, **options}))


class TwoLevels(nn.Module):
    """A backbone of the user's own, with maps at strides 8 and 16."""

    out_channels = (64, 64)

    def __init__(self):
        super().__init__()
        self.first = Conv2dNormActivation(3, 64, 8, stride=8, padding=0, norm_layer=None)
        self.second = Conv2dNormActivation(64, 64, stride=2, norm_layer=None)

    def forward(self, images):
        fine = self.first(images)
        return {"fine": fine, "coarse": self.second(fine)}


def _one_stage(family, ratios, **options):
    backbone = TwoLevels()
    backbone.out_channels = 64
    anchors = AnchorGenerator(((8,), (16,)) if family is FCOS else ((32,), (64,)), (ratios,) * 2)
    sizes = {"min_size": 128, "max_size": 192, "topk_candidates": 100, "detections_per_img": 20}
    return _seeded(family(backbone, CLASSES, anchor_generator=anchors, **{**sizes, **options}))


def small_retinanet(**options):
    return _one_stage(RetinaNet, (0.5, 1.0, 2.0), **{"score_thresh": 0.01, **options})


def small_fcos(**options):
    return _one_stage(FCOS, (1.0,), **{"score_thresh": 0.05, **options})


def small_ssd(classes=CLASSES, **options):
    anchors = DefaultBoxGenerator([[2], [2]])
    return _seeded(
        SSD(TwoLevels(), anchors, (96, 96), classes, **{"topk_candidates": 30, "detections_per_img": 20, **options})
    )


def random_target(image, count, seed=0):
    """Boxes on the image, each with a label, a mask and keypoints."""
    generator = torch.Generator().manual_seed(seed)
    height, width = image.shape[1:]
    extent = torch.tensor([width, height])
    corners = torch.rand(count, 2, generator=generator) * 0.5 * extent
    sides = (0.1 + 0.35 * torch.rand(count, 2, generator=generator)) * extent
    points = corners[:, None] + torch.rand(count, KEYPOINTS, 2, generator=generator) * sides[:, None]
    return {
        "boxes": torch.cat([corners, corners + sides], 1),
        "labels": torch.randint(1, CLASSES, (count,), generator=generator),
        "masks": torch.randint(2, (count, height, width), generator=generator, dtype=torch.uint8),
        "keypoints": torch.cat([points, torch.randint(2, (count, KEYPOINTS, 1), generator=generator)], 2),
    }


def assert_same_detections(actual, expected):
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected, strict=True):
        agreement = compare_detections(wanted, found)
        assert agreement.agrees, str(agreement)


def check_many_one_and_none(compiled, model, images):
    """Raises the background's bias until one detection is left, and then none. The compiled model has to follow."""
    bias, threshold = model.roi_heads.box_predictor.cls_score.bias, model.roi_heads.score_thresh
    logits = []
    hook = model.roi_heads.box_predictor.cls_score.register_forward_hook(lambda *given: logits.append(given[2]))
    expected = model(images)
    hook.remove()
    assert all(len(found["boxes"]) > 10 for found in expected)
    assert_same_detections(compiled(images), expected)
    with no_eager_kernels():
        compiled(images)

    # A candidate passes while the background's logit has grown by less than its margin.
    odds = (logits[0] - logits[0][:, :1]).double().exp()[:, 1:]
    first, second = (odds / threshold - odds.sum(1, keepdim=True)).flatten().topk(2).values.log().tolist()
    start = float(bias[0])
    for count, raised in [(1, (first + second) / 2), (0, first + 1)]:
        bias[0] = start + raised
        expected = model(images)
        assert sum(len(found["boxes"]) for found in expected) == count
        assert_same_detections(compiled(images), expected)
    bias[0] = start


def share_on_bf16_grid(boxes, image):
    """Of the corners that were not clipped. Only resizing the image by a power of two keeps the grid."""
    corners = boxes[(boxes > 0) & (boxes < torch.tensor(image.shape[:0:-1]).repeat(2) - 0.01)]
    assert len(corners) > 20
    return (corners == corners.bfloat16().float()).float().mean()
