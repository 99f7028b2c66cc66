"""Non-maximum suppression: torchvision's op, and four of our own that know about classes."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true  # _compat.shapes needs a newer torch than XLA's

from .._compat import xla
from .._compat.dispatcher import check
from ..decompositions import nms_by_class, nms_fixed_steps
from .checks import check_at_least, check_dtype, check_floating, check_same_device, check_shape
from .definition import OpDefinition, Policy
from .inputs import Scene

ON_XLA = nms_fixed_steps.Runner(xla.repeat, xla.evaluate)


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    output_size: int,
    score_threshold: float | None = None,
    classes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The first ``output_size`` boxes that non-maximum suppression keeps, in shapes that do not depend on data.

    Args:
        boxes: [N,4], as x1, y1, x2, y2.
        scores: [N]. Of equal scores, the lower index comes first.
        iou_threshold: A box is dropped if its IoU with a better one that is kept is above this.
        output_size: How many indices are returned. The search stops once it has as many.
        score_threshold: Only boxes with a score above this take part.
        classes: [N]. Boxes of different classes do not suppress each other.

    Returns:
        ``indices``, int64 [output_size], by decreasing score and padded with -1, and ``count``, an int64 scalar tensor
        that says how many of them are not padding.
    """
    return torch.ops.detops.nms_padded(boxes, scores, iou_threshold, output_size, score_threshold, classes)


def check_boxes(op: str, boxes: Tensor, scores: Tensor, classes: Tensor | None = None) -> None:
    check_shape(op, "boxes", boxes, ("N", 4))
    check_shape(op, "scores", scores, boxes.shape[:1], ", one for each box")
    if classes is not None:
        check_shape(op, "classes", classes, boxes.shape[:1], ", one for each box")
        check(not classes.is_complex(), lambda: f"{op}: classes has dtype {classes.dtype}, but must be real.")
    check_same_device(op, boxes=boxes, scores=scores, classes=classes)


def _check(op: str, boxes: Tensor, scores: Tensor, classes: Tensor | None = None) -> None:
    check_boxes(op, boxes, scores, classes)
    check_floating(op, boxes=boxes, scores=scores)


def fake_keep(boxes: Tensor, *_: object) -> Tensor:
    """Any number of indices from none to all. torchvision's own fake kernel promises at least two."""
    total = boxes.shape[0]
    if statically_known_true(total == 0):
        return boxes.new_empty(0, dtype=torch.int64)
    count = torch.library.get_ctx().new_dynamic_size(max=total if isinstance(total, int) else None)
    check(count <= total)
    return boxes.new_empty(count, dtype=torch.int64)


def _check_tunable(op: str, boxes: Tensor, scores: Tensor, classes: Tensor | None, iou_threshold: Tensor) -> None:
    _check(op, boxes, scores, classes)
    check_shape(op, "iou_threshold", iou_threshold, ())
    check_floating(op, iou_threshold=iou_threshold)
    check_same_device(op, boxes=boxes, iou_threshold=iou_threshold)


def _check_masked(boxes: Tensor, *rest: Any) -> None:
    *tunable, candidates, output_size = rest
    _check_tunable("masked_nms", boxes, *tunable)
    check_shape("masked_nms", "candidates", candidates, boxes.shape[:1], ", one for each box")
    check_dtype("masked_nms", "candidates", candidates, torch.bool)
    check_same_device("masked_nms", boxes=boxes, candidates=candidates)
    check_at_least("masked_nms", 0, output_size=output_size)


def _check_padded(
    boxes: Tensor, scores: Tensor, iou: float, output_size: int, score_threshold: float | None, classes: Tensor | None
) -> None:
    _check("nms_padded", boxes, scores, classes)
    check_at_least("nms_padded", 0, output_size=output_size)


def _fake_padded(boxes: Tensor, output_size: int) -> tuple[Tensor, Tensor]:
    return boxes.new_empty(output_size, dtype=torch.int64), boxes.new_empty((), dtype=torch.int64)


def _nms_padded(
    boxes: Tensor, scores: Tensor, iou: float, output_size: int, score_threshold: float | None, classes: Tensor | None
) -> tuple[Tensor, Tensor]:
    if boxes.device.type == "xla":
        # torch_xla's nms is a copy to the CPU.
        steps = functools.partial(nms_fixed_steps.nms_padded, runner=ON_XLA)
        return xla.call_with_views(steps, boxes, scores, iou, output_size, score_threshold, classes)
    candidates = torch.ones_like(scores, dtype=torch.bool) if score_threshold is None else scores > score_threshold
    return nms_by_class.masked_nms(boxes, scores, classes, iou, candidates, output_size)


def _sample_padded(scene: Scene) -> tuple[Any, ...]:
    boxes, scores, classes = scene.candidates()
    return boxes, scores, 0.5, 300, 0.05, classes


def _sample_masked(scene: Scene) -> tuple[Any, ...]:
    boxes, scores, classes = scene.candidates()
    return boxes, scores, classes, torch.tensor(0.5, dtype=torch.float64), scores > 0.05, 300


_define = functools.partial(OpDefinition, decomposition="nms", cpp="nms", triton="nms", onnx="nms")
OPS = (
    _define(
        name="torchvision::nms",
        check=lambda boxes, scores, _: _check("nms", boxes, scores),
        fake=fake_keep,
        policy=Policy(geometry=("dets", "scores")),
        boxes=("dets",),
        sample=lambda scene: (*scene.candidates()[:2], 0.5),
        fixed_steps=nms_fixed_steps.nms,
        stock_kernel_checks=lambda *_: True,
    ),
    _define(
        name="detops::batched_nms",
        schema="(Tensor boxes, Tensor scores, Tensor classes, float iou_threshold) -> Tensor",
        check=lambda boxes, scores, classes, _: _check("batched_nms", boxes, scores, classes),
        fake=fake_keep,
        policy=Policy(geometry=("boxes", "scores"), indices=("classes",)),
        boxes=("boxes",),
        sample=lambda scene: (*scene.candidates(), 0.5),
        eager=nms_by_class.batched_nms,
        built_on="torchvision::nms",
        fixed_steps=nms_fixed_steps.batched_nms,
    ),
    _define(
        name="detops::tunable_nms",  # A schema's `float` is a constant of the graph, so this threshold is a tensor.
        schema="(Tensor boxes, Tensor scores, Tensor? classes, Tensor iou_threshold) -> Tensor",
        check=functools.partial(_check_tunable, "tunable_nms"),
        fake=fake_keep,
        policy=Policy(geometry=("boxes", "scores"), indices=("classes", "iou_threshold")),
        boxes=("boxes",),
        sample=lambda scene: (*scene.candidates(), torch.tensor(0.5, dtype=torch.float64)),
        eager=nms_by_class.tunable_nms,
        built_on="torchvision::nms",
        fixed_steps=nms_fixed_steps.tunable_nms,
    ),
    _define(
        name="detops::nms_padded",
        schema="(Tensor boxes, Tensor scores, float iou_threshold, SymInt output_size, float? score_threshold, "
        "Tensor? classes) -> (Tensor, Tensor)",
        check=_check_padded,
        fake=lambda boxes, scores, iou, output_size, *_: _fake_padded(boxes, output_size),
        policy=Policy(geometry=("boxes", "scores"), indices=("classes",), results=(None, None)),
        boxes=("boxes",),
        sample=_sample_padded,
        eager=_nms_padded,
        built_on="torchvision::nms",
        fixed_steps=nms_fixed_steps.nms_padded,
    ),
    _define(
        name="detops::masked_nms",  # Rows that are not `candidates` may hold anything.
        schema="(Tensor boxes, Tensor scores, Tensor? classes, Tensor iou_threshold, Tensor candidates, "
        "SymInt output_size) -> (Tensor, Tensor)",
        check=_check_masked,
        fake=lambda boxes, *rest: _fake_padded(boxes, rest[-1]),
        policy=Policy(
            geometry=("boxes", "scores"), indices=("classes", "iou_threshold", "candidates"), results=(None, None)
        ),
        boxes=("boxes",),
        sample=_sample_masked,
        eager=nms_by_class.masked_nms,
        built_on="torchvision::nms",
        fixed_steps=nms_fixed_steps.masked_nms,
    ),
)
