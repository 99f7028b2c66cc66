"""The seeded detectors and their pictures: at full size for a GPU, and tiny for a rehearsal."""

from torch import Tensor, nn

from inductor_detops.zoo.detectors import build_detector
from inductor_detops.zoo.pictures import drawn_picture
from inductor_detops.zoo.seeded import seed_weights

from ..work import fine_tuned
from .machine import Machine
from .names import RETINANET, TRAINING


def picture(machine: Machine, seed: int = 0) -> Tensor:
    return drawn_picture(*((96, 128) if machine.is_rehearsal else (480, 640)), seed).to(machine.device)


def _tiny(name: str) -> nn.Module:
    from tests.detectors import small_retinanet
    from tests.zoo.tiny import tiny_mask_rcnn

    if name == RETINANET:
        return small_retinanet(topk_candidates=30)
    model = tiny_mask_rcnn()
    # With so few boxes, two random samples would give quite different losses. These take them all.
    model.rpn.fg_bg_sampler.batch_size_per_image = 1000
    model.rpn._post_nms_top_n["training"] = 12
    model.roi_heads.fg_bg_sampler.batch_size_per_image, model.roi_heads.fg_bg_sampler.positive_fraction = 32, 0.5
    return model


def detector(machine: Machine, name: str) -> nn.Module:
    if machine.is_rehearsal:
        model = _tiny(name)
    else:
        model = build_detector("retinanet_resnet50_fpn" if name == RETINANET else "maskrcnn_resnet50_fpn")
        model = fine_tuned(model) if name == TRAINING else model
    return seed_weights(model.to(machine.device), picture(machine)).train(name == TRAINING)
