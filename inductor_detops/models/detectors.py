"""The ``forward`` of each family of detectors, for calls with targets.

torchvision checks the targets for degenerate boxes with a branch on data, in the middle of ``forward``. Here the check
is an op. Calls with no targets go to torchvision's own code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.input_sizes import declare_varying_sizes
from .matching import match
from .stand_in import StandIn

Targets = list[dict[str, Tensor]]
_MODULE = "models.detection"
_SEE_TARGETS = ("transform", "rpn", "roi_heads", "head", "classification_head", "regression_head", "proposal_matcher")


def _is_torchvisions(part: Any) -> bool:
    """Of the part itself, and of the pieces of it that see the targets."""
    pieces = [getattr(part, name) for name in _SEE_TARGETS if hasattr(part, name)]
    return type(part).__module__.startswith("torchvision.") and all([_is_torchvisions(p) for p in pieces])  # noqa: C419


def _declare(self: Any, images: Any, targets: Any) -> None:
    # Someone else's code may well branch on how many objects there are.
    declare_varying_sizes(images, targets, targets is not None and _is_torchvisions(self))


def _prepare(self: Any, images: list[Tensor], targets: Targets) -> tuple[Any, Targets, dict[str, Tensor]]:
    for index, target in enumerate(targets):
        boxes = target["boxes"]
        if not isinstance(boxes, Tensor) or boxes.dim() != 2 or boxes.shape[1] != 4:
            raise RuntimeError(f"The boxes of the target at index {index} must be a tensor of shape [N,4].")
    batch, targets = self.transform(images, targets)
    for index, target in enumerate(targets):
        target["boxes"] = torch.ops.detops._checked_boxes(target["boxes"], index)
    features = self.backbone(batch.tensors)
    return batch, targets, {"0": features} if isinstance(features, Tensor) else features


def two_stage(original: Callable[..., Any], self: Any, images: list[Tensor], targets: Targets | None) -> Any:
    _declare(self, images, targets)
    if targets is None:
        return original(self, images, targets)
    batch, targets, features = _prepare(self, images, targets)
    proposals, proposal_losses = self.rpn(batch, features, targets)
    detections, losses = self.roi_heads(features, proposals, batch.image_sizes, targets)
    detections = self.transform.postprocess(detections, batch.image_sizes, [tuple(i.shape[-2:]) for i in images])
    return self.eager_outputs({**losses, **proposal_losses}, detections)


def _one_stage(losses: Callable[..., dict[str, Tensor]]) -> Callable[..., Any]:
    def forward(original: Callable[..., Any], self: Any, images: list[Tensor], targets: Targets | None) -> Any:
        _declare(self, images, targets)
        if targets is None or not self.training:
            return original(self, images, None)
        batch, targets, features = _prepare(self, images, targets)
        maps = list(features.values())
        outputs = self.head(maps)
        return self.eager_outputs(losses(self, targets, outputs, self.anchor_generator(batch, maps), maps), [])

    return forward


def _retinanet_losses(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor], maps: list[Tensor]) -> Any:
    return self.compute_loss(targets, outputs, anchors)


def _fcos_losses(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor], maps: list[Tensor]) -> Any:
    return self.compute_loss(targets, outputs, anchors, [level.shape[2] * level.shape[3] for level in maps])


def _ssd_losses(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor], maps: list[Tensor]) -> Any:
    return self.compute_loss(targets, outputs, anchors, match(self.proposal_matcher, targets, anchors))


STAND_INS = (
    StandIn(f"{_MODULE}.generalized_rcnn:GeneralizedRCNN.forward", two_stage, "d207f45d496e"),
    StandIn(f"{_MODULE}.retinanet:RetinaNet.forward", _one_stage(_retinanet_losses), "ba0b80019e17"),
    StandIn(f"{_MODULE}.fcos:FCOS.forward", _one_stage(_fcos_losses), "f952df339fd7"),
    StandIn(f"{_MODULE}.ssd:SSD.forward", _one_stage(_ssd_losses), "cb1f704a1297"),
)
