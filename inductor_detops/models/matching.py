"""Matching ground truth to anchors and proposals, for any number of objects down to none.

torchvision has a separate branch for an image with no objects, which cannot be chosen while their number is unknown.
So such a target gets one more object, a decoy, far outside every image. It overlaps nothing, so the real objects match
as before, and an image with none comes out as all background.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_iou

from .._compat.dispatcher import check
from .._compat.shapes import is_known
from .stand_in import StandIn

Targets = list[dict[str, Tensor]]
_MODULE = "models.detection"
_DECOY = (-60000.0, -60000.0, -59000.0, -59000.0)
_IGNORED = -1


def _with_decoy(boxes: Tensor) -> Tensor:
    return torch.cat([boxes, boxes.new_tensor([_DECOY])])


def _needs_decoy(target: dict[str, Tensor]) -> bool:
    count = target["boxes"].shape[0]
    return not (is_known(count == 0) or is_known(count > 0))


def _with_decoys(targets: Targets) -> Targets:
    def extended(target: dict[str, Tensor]) -> dict[str, Tensor]:
        labels = torch.nn.functional.pad(target["labels"], (0, 1), value=_IGNORED)
        return {**target, "boxes": _with_decoy(target["boxes"]), "labels": labels}

    return [extended(target) if _needs_decoy(target) else target for target in targets]


def match(matcher: Callable[[Tensor], Tensor], targets: Targets, anchors: list[Tensor]) -> list[Tensor]:
    """For each anchor of each image the index of its object, or the matcher's negative code for none."""

    def one(target: dict[str, Tensor], anchors: Tensor) -> Tensor:
        if _needs_decoy(target):
            # Matchers give every object its best anchor, however poor, so the decoy brings an anchor of its own.
            return matcher(box_iou(_with_decoy(target["boxes"]), _with_decoy(anchors)))[:-1]
        if target["boxes"].shape[0] == 0:
            return torch.full_like(anchors[:, 0], -1, dtype=torch.int64)
        return matcher(box_iou(target["boxes"], anchors))

    return [one(target, per_image) for target, per_image in zip(targets, anchors, strict=True)]


def matcher_call(original: Callable[..., Tensor], self: Any, quality: Tensor) -> Tensor:
    # The matcher refuses an empty matrix, and PyTorch cannot always prove that a product of unbacked sizes is not zero.
    if not is_known(quality.numel() == 0):
        check(quality.numel() != 0)
    return original(self, quality)


def assign_targets_to_anchors(original: Callable[..., Any], self: Any, anchors: list[Tensor], targets: Targets) -> Any:
    if not any([_needs_decoy(target) for target in targets]):  # noqa: C419 (Dynamo needs the list)
        return original(self, anchors, targets)
    targets = [{**target, "boxes": _with_decoy(target["boxes"])} for target in targets]
    labels, boxes = original(self, [_with_decoy(per_image) for per_image in anchors], targets)
    return [per_image[:-1] for per_image in labels], [per_image[:-1] for per_image in boxes]


def select_training_samples(original: Callable[..., Any], self: Any, proposals: list[Tensor], targets: Targets) -> Any:
    # Ground truth joins the proposals, and the decoy's label keeps it from being sampled there.
    self.check_targets(targets)
    return original(self, proposals, _with_decoys(targets))


def retinanet_loss(self: Any, targets: Targets, head_outputs: Any, anchors: list[Tensor]) -> Any:
    return self.head.compute_loss(targets, head_outputs, anchors, match(self.proposal_matcher, targets, anchors))


def fcos_loss(original: Callable[..., Any], self: Any, targets: Targets, *rest: Any) -> Any:
    # FCOS matches only the points inside a box, and none lies inside the decoy.
    return original(self, _with_decoys(targets), *rest)


STAND_INS = (
    StandIn(f"{_MODULE}._utils:Matcher.__call__", matcher_call),
    StandIn(
        f"{_MODULE}.rpn:RegionProposalNetwork.assign_targets_to_anchors", assign_targets_to_anchors, "b37c88c72b84"
    ),
    StandIn(
        f"{_MODULE}.roi_heads:RoIHeads.select_training_samples",
        select_training_samples,
        "875bb5f05ef5",
        ("RoIHeads.assign_targets_to_proposals",),
    ),
    StandIn(f"{_MODULE}.retinanet:RetinaNet.compute_loss", retinanet_loss, "41d2b4882442"),
    StandIn(f"{_MODULE}.fcos:FCOS.compute_loss", fcos_loss, "db0c527b0f58", ("FCOSHead.compute_loss",)),
)
