"""Matching ground truth to anchors and proposals, for any number of objects down to none.

torchvision has a separate branch for an image with no objects, which cannot be chosen while their number is unknown.
So such a target gets one more object, a dummy, far outside every image. It overlaps nothing, so the real objects match
as before, and an image with none comes out as all background.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import boxes as box_ops

from ..._compat.dispatcher import check
from ..._compat.shapes import is_known
from .library import DETECTION, stand_in

Targets = list[dict[str, Tensor]]
_DUMMY = (-60000.0, -60000.0, -59000.0, -59000.0)
_IGNORED = -1


def _with_dummy(boxes: Tensor) -> Tensor:
    return torch.cat([boxes, boxes.new_tensor([_DUMMY])])


def _needs_dummy(target: dict[str, Tensor]) -> bool:
    count = target["boxes"].shape[0]
    return not (is_known(count == 0) or is_known(count > 0))


def _with_dummies(targets: Targets) -> Targets:
    def extended(target: dict[str, Tensor]) -> dict[str, Tensor]:
        labels = torch.nn.functional.pad(target["labels"], (0, 1), value=_IGNORED)
        return {**target, "boxes": _with_dummy(target["boxes"]), "labels": labels}

    return [extended(target) if _needs_dummy(target) else target for target in targets]


def match(matcher: Callable[[Tensor], Tensor], targets: Targets, anchors: list[Tensor]) -> list[Tensor]:
    """For each anchor of each image the index of its object, or the matcher's negative code for none."""

    def one(target: dict[str, Tensor], anchors: Tensor) -> Tensor:
        if _needs_dummy(target):
            # Matchers give every object its best anchor, however poor, so the dummy brings an anchor of its own.
            return matcher(box_ops.box_iou(_with_dummy(target["boxes"]), _with_dummy(anchors)))[:-1]
        if target["boxes"].shape[0] == 0:
            return torch.full_like(anchors[:, 0], -1, dtype=torch.int64)
        return matcher(box_ops.box_iou(target["boxes"], anchors))

    return [one(target, per_image) for target, per_image in zip(targets, anchors, strict=True)]


@stand_in(f"{DETECTION}._utils:Matcher.__call__")
def matcher_call(original: Callable[..., Tensor], self: Any, quality: Tensor) -> Tensor:
    # The matcher refuses an empty matrix, and PyTorch cannot always prove that a product of unbacked sizes is not zero.
    if not is_known(quality.numel() == 0):
        check(quality.numel() != 0)
    return original(self, quality)


@stand_in(f"{DETECTION}.rpn:RegionProposalNetwork.assign_targets_to_anchors", "b37c88c72b84")
def assign_targets_to_anchors(original: Callable[..., Any], self: Any, anchors: list[Tensor], targets: Targets) -> Any:
    if not any([_needs_dummy(target) for target in targets]):  # noqa: C419 (Dynamo needs the list)
        return original(self, anchors, targets)
    targets = [{**target, "boxes": _with_dummy(target["boxes"])} for target in targets]
    labels, boxes = original(self, [_with_dummy(per_image) for per_image in anchors], targets)
    return [per_image[:-1] for per_image in labels], [per_image[:-1] for per_image in boxes]


@stand_in(
    f"{DETECTION}.roi_heads:RoIHeads.select_training_samples",
    "875bb5f05ef5",
    helpers=("RoIHeads.assign_targets_to_proposals",),
)
def select_training_samples(original: Callable[..., Any], self: Any, proposals: list[Tensor], targets: Targets) -> Any:
    # Ground truth joins the proposals, and the dummy's label keeps it from being sampled there.
    self.check_targets(targets)
    return original(self, proposals, _with_dummies(targets))


@stand_in(f"{DETECTION}.retinanet:RetinaNet.compute_loss", "41d2b4882442")
def retinanet_loss(self: Any, targets: Targets, head_outputs: Any, anchors: list[Tensor]) -> Any:
    return self.head.compute_loss(targets, head_outputs, anchors, match(self.proposal_matcher, targets, anchors))


@stand_in(f"{DETECTION}.fcos:FCOS.compute_loss", "db0c527b0f58", helpers=("FCOSHead.compute_loss",))
def fcos_loss(original: Callable[..., Any], self: Any, targets: Targets, *rest: Any) -> Any:
    # FCOS matches only the points inside a box, and none lies inside the dummy.
    return original(self, _with_dummies(targets), *rest)
