"""The ``forward`` of each family of detectors, for calls with targets.

torchvision checks the targets for degenerate boxes with a branch on data, in the middle of ``forward``. Here the check
is an op. Calls with no targets go to torchvision's own code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import boxes as box_ops

from ...compile_time.fixed_floats import declare_fixed_floats
from ...decompositions.tracing import assert_all
from ..input_sizes import declare_varying_sizes
from ..patches import is_stock
from .library import DETECTION, stand_in
from .matching import match

Targets = list[dict[str, Tensor]]
_KEEPS = ("self.eager_outputs", "self.compute_loss", "self.postprocess_detections")
_SEE_TARGETS = ("transform", "rpn", "roi_heads", "head", "classification_head", "regression_head", "proposal_matcher")


@torch.compiler.assume_constant_result
def _stock_methods(kind: type) -> tuple[str, ...]:
    """Their names. There are none if the class, one of its methods or ``box_iou`` is not torchvision's own."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("torchvision.")]
    methods = [(base, name) for base in own for name, value in vars(base).items() if callable(value)]
    is_whole = kind in own and all(is_stock(slot, "torchvision") for slot in (*methods, (box_ops, "box_iou")))
    return tuple(name for _, name in methods if is_whole)


def _is_torchvisions(part: Any) -> bool:
    """Of the part itself, and of the pieces of it that see the targets."""
    pieces = [_is_torchvisions(getattr(part, name)) for name in _SEE_TARGETS if hasattr(part, name)]
    methods = [name not in part.__dict__ for name in _stock_methods(type(part))]
    return (
        bool(methods) and all(methods + pieces) and getattr(part, "box_similarity", box_ops.box_iou) is box_ops.box_iou
    )


def _declare(self: Any, images: Any, targets: Any) -> None:
    declare_fixed_floats()
    # Someone else's code may well branch on how many objects there are, and must not be shown a dummy among them.
    declare_varying_sizes(images, targets, targets is not None and _is_torchvisions(self))


def _are_well_formed(targets: Targets | None) -> bool:
    """Others go to torchvision's own code, which raises its own error."""
    boxes = [target["boxes"] for target in targets or ()]
    return targets is not None and all([isinstance(b, Tensor) and b.dim() == 2 and b.shape[1] == 4 for b in boxes])  # noqa: C419


def _checked(self: Any, boxes: Tensor, index: int) -> Tensor:
    boxes = torch.ops.detops._checked_boxes(boxes, index)
    if not self.training:
        # Nothing else reads them, and an op whose result is not read is dropped. It raises before this can.
        assert_all(~(boxes[:, 2:] <= boxes[:, :2]), "A target holds a box with no width or no height.")
    return boxes


def _prepare(self: Any, images: list[Tensor], targets: Targets) -> tuple[Any, Targets, dict[str, Tensor]]:
    batch, targets = self.transform(images, targets)
    for index, target in enumerate(targets):
        target["boxes"] = _checked(self, target["boxes"], index)
    features = self.backbone(batch.tensors)
    return batch, targets, {"0": features} if isinstance(features, Tensor) else features


@stand_in(f"{DETECTION}.generalized_rcnn:GeneralizedRCNN.forward", "d207f45d496e", keeps=_KEEPS)
def two_stage(original: Callable[..., Any], self: Any, images: list[Tensor], targets: Any) -> Any:
    _declare(self, images, targets)
    if not _are_well_formed(targets):
        return original(self, images, targets)
    batch, targets, features = _prepare(self, images, targets)
    proposals, proposal_losses = self.rpn(batch, features, targets)
    detections, losses = self.roi_heads(features, proposals, batch.image_sizes, targets)
    detections = self.transform.postprocess(detections, batch.image_sizes, [tuple(i.shape[-2:]) for i in images])
    return self.eager_outputs({**losses, **proposal_losses}, detections)


def _one_stage(losses: Callable[..., dict[str, Tensor]]) -> Callable[..., Any]:
    def forward(original: Callable[..., Any], self: Any, images: list[Tensor], targets: Any) -> Any:
        _declare(self, images, targets)
        if not _are_well_formed(targets) or not (self.training or _is_torchvisions(self.transform)):
            return original(self, images, targets)
        if not self.training:
            for index, target in enumerate(targets):
                _checked(self, target["boxes"], index)
            return original(self, images, None)
        batch, targets, features = _prepare(self, images, targets)
        maps = list(features.values())
        outputs = self.head(maps)
        return self.eager_outputs(losses(self, targets, outputs, self.anchor_generator(batch, maps), maps), [])

    return forward


@stand_in(f"{DETECTION}.retinanet:RetinaNet.forward", "ba0b80019e17", keeps=_KEEPS)
@_one_stage
def retinanet(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor], maps: list[Tensor]) -> Any:
    return self.compute_loss(targets, outputs, anchors)


@stand_in(f"{DETECTION}.fcos:FCOS.forward", "f952df339fd7", keeps=_KEEPS)
@_one_stage
def fcos(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor], maps: list[Tensor]) -> Any:
    return self.compute_loss(targets, outputs, anchors, [level.shape[2] * level.shape[3] for level in maps])


@stand_in(f"{DETECTION}.ssd:SSD.forward", "cb1f704a1297", keeps=_KEEPS)
@_one_stage
def ssd(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor], maps: list[Tensor]) -> Any:
    return self.compute_loss(targets, outputs, anchors, match(self.proposal_matcher, targets, anchors))
