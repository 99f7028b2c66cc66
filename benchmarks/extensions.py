"""The ops that torchvision lacks, beside the extensions and the spellings that are used for them.

Here eager is our own op, outside any graph. Every other result is checked against that.
"""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inductor_detops import ops
from inductor_detops.ops.definition import DEFINITIONS
from inductor_detops.ops.inputs import Scene

from . import checks, peers
from .inputs import boxes_at_constant_density, clustered_boxes
from .work import Case, Work, backward, inference

_SUITE = "extensions"


def _with_rivals(work: Work, **rivals: Callable[[], Any]) -> Work:
    return replace(work, rivals={kind: partial(dict, **{kind: call}) for kind, call in rivals.items()})


def _detectron2(op: str, *args: Any) -> Any:
    importlib.import_module("detectron2.layers")
    return getattr(torch.ops.detectron2, op)(*args)


def _nms_rotated(draw: Callable[[Scene, int], Tensor], count: int, threshold: float) -> Work:
    scene = Scene()
    inputs = scene.turned(draw(scene, count)), scene.scores(count)
    work = inference(lambda *given: ops.nms_rotated(*given, threshold), *inputs)
    work = _with_rivals(work, detectron2=partial(_detectron2, "nms_rotated", *inputs, threshold))
    return replace(work, rivals={**work.rivals, "openvino": partial(peers.openvino_nms_rotated, *inputs, threshold)})


def _box_iou_rotated() -> Work:
    inputs = DEFINITIONS["detops::rotated_iou"].sample(Scene())[:2]
    return _with_rivals(
        inference(ops.box_iou_rotated, *inputs), detectron2=partial(_detectron2, "box_iou_rotated", *inputs)
    )


def _roi_align_rotated(is_backward: bool) -> Work:
    scene = Scene()
    maps, rois = (
        scene.maps(4),
        torch.nn.functional.pad(scene.turned(scene.scattered_boxes(512 if is_backward else 1000)), (1, 0)),
    )

    def ours(maps: Tensor) -> Tensor:
        return ops.roi_align_rotated(maps, rois, 7, 1 / 4, 2)

    def theirs(maps: Tensor) -> Tensor:
        return importlib.import_module("detectron2.layers").roi_align_rotated(maps, rois, (7, 7), 1 / 4, 2)

    return _beside(ours, "detectron2", theirs, (maps,), is_backward)


def _beside(
    ours: Callable[..., Tensor], kind: str, theirs: Callable[..., Tensor], inputs: Any, is_backward: bool
) -> Work:
    work = backward(lambda: (ours, *inputs)) if is_backward else inference(ours, *inputs)
    return _with_rivals(work, **{kind: partial(work.call, theirs)})


def _mmcv_soft_nms(boxes: Tensor, scores: Tensor, method: str, min_score: float) -> tuple[Tensor, Tensor]:
    found = boxes.new_empty(len(boxes), 5)
    options = 0.3, 0.5, min_score, {"linear": 1, "gaussian": 2}[method], 0
    keep = importlib.import_module("mmcv._ext").softnms(boxes, scores, found, *options)
    return keep, found[: len(keep), 4]


def _soft_nms(draw: Callable[[Scene, int], Tensor], method: str) -> Work:
    scene, min_score = Scene(), 0.001
    inputs = draw(scene, 5000), scene.scores(5000)
    work = inference(partial(ops.soft_nms, method=method, min_score=min_score), *inputs)
    work = _with_rivals(work, mmcv=partial(_mmcv_soft_nms, *inputs, method, min_score))
    return replace(work, rivals={**work.rivals, "openvino": partial(peers.openvino_soft_nms, *inputs, 0.5, min_score)})


def _by_grid_sample(shapes: list[list[int]], value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """For one image, whose heads are ``grid_sample``'s batch."""
    maps = value[0].permute(1, 2, 0).split([height * width for height, width in shapes], 2)
    grids = (2 * locations[0] - 1).permute(2, 1, 0, 3, 4)
    sample = partial(torch.nn.functional.grid_sample, align_corners=False)
    read = [sample(level.unflatten(2, shape), grid) for level, shape, grid in zip(maps, shapes, grids, strict=True)]
    return (torch.cat(read, 3) * weights.flatten(3).permute(2, 0, 1, 3)).sum(3).flatten(0, 1).T[None].contiguous()


def _attention(is_backward: bool) -> Work:
    value, shapes, locations, weights = DEFINITIONS["detops::ms_deform_attn"].sample(Scene())
    # At a cell's centre the slope jumps, and there the two forms may round to different sides.
    cells = locations * shapes.flip(1)[:, None] - 0.5
    locations = (cells.floor() + (cells - cells.floor()).clamp(0.001, 0.999) + 0.5) / shapes.flip(1)[:, None]

    def ours(value: Tensor, *rest: Tensor) -> Tensor:
        return ops.ms_deform_attn(value, shapes, *rest)

    return _beside(
        ours, "grid_sample", partial(_by_grid_sample, shapes.tolist()), (value, locations, weights), is_backward
    )


def cases() -> Iterator[Case]:
    def case(name: str, build: Callable[[], Work], *rivals: str, **more: Any) -> Case:
        return Case(_SUITE, name, build, ("eager", *rivals, "detops"), **more)

    for kind, draw, threshold in ("scattered", Scene.scattered_boxes, 0.7), ("clustered", clustered_boxes, 0.5):
        build = partial(_nms_rotated, draw, 5000, threshold)
        yield case(f"nms_rotated, 5,000 {kind}, IoU {threshold}", build, "detectron2", "openvino")
        for count in (5000, 50_000, 500_000):
            build = partial(
                _nms_rotated, partial(boxes_at_constant_density, clustered=kind == "clustered"), count, threshold
            )
            yield case(f"nms_rotated sweep, {count:,} {kind}", build, series=f"{kind} rotated", count=count)
        # OpenVINO has no linear decay.
        for method, rivals in ("linear", ["mmcv"]), ("gaussian", ["mmcv", "openvino"]):
            yield case(
                f"soft_nms, 5,000 {kind}, {method}", partial(_soft_nms, draw, method), *rivals, check=checks.same_picks
            )
    yield case("box_iou_rotated, 1,000 by 1,000", _box_iou_rotated, "detectron2")
    yield case("roi_align_rotated, 1,000 RoIs", partial(_roi_align_rotated, False), "detectron2")
    yield case("roi_align_rotated backward, 512 RoIs", partial(_roi_align_rotated, True), "detectron2")
    for way in ("", " backward"):
        yield case(f"ms_deform_attn{way}, 20,197 queries", partial(_attention, bool(way)), "grid_sample")
