"""NMS on few boxes as a part of a graph. Each candidate's graph holds many calls, so that entering it counts little.

The calls differ in their thresholds, or a compiler could merge them. What they keep is joined into one result.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor

from inductor_detops.ops.inputs import Scene

from . import peers
from .inputs import boxes_at_constant_density
from .work import Case, Work, inference

CALLS, BOXES = 25, 100


def _onnxruntime(boxes: Tensor, scores: Tensor, thresholds: list[float]) -> peers.Forms:
    from onnx import TensorProto, helper

    inputs = {"boxes": boxes[None].numpy(), "scores": scores[None, None].numpy()}
    limits = {f"threshold{i}": np.float32([threshold]) for i, threshold in enumerate(thresholds)}
    nodes = [helper.make_node("NonMaxSuppression", [*inputs, "most", name], [f"keep_{name}"]) for name in limits]
    nodes.append(helper.make_node("Concat", [f"keep_{name}" for name in limits], ["result"], axis=0))
    run = peers._onnxruntime(nodes, inputs, {"most": np.array([len(boxes)]), **limits}, TensorProto.INT64)
    return {"NonMaxSuppression": lambda: run()[:, 2]}


def _openvino(boxes: Tensor, scores: Tensor, thresholds: list[float]) -> peers.Forms:
    def build(op: Any, *parameters: Any) -> Any:
        def suppress(threshold: float) -> Any:
            limits = np.int64(len(boxes)), np.float32(threshold), np.finfo(np.float32).min
            return op.non_max_suppression(*parameters, *map(op.constant, limits), sort_result_descending=False)

        return op.concat([suppress(threshold).output(0) for threshold in thresholds], 0)

    run = peers._openvino(build, boxes[None].numpy(), scores[None, None].numpy())
    return {"NonMaxSuppression": lambda: run()[:, 2]}


def _work(clustered: bool, lowest: float) -> Work:
    scene, thresholds = Scene(), [lowest + step / 1000 for step in range(CALLS)]
    inputs = boxes_at_constant_density(scene, BOXES, clustered), scene.scores(BOXES)
    rivals = {"onnxruntime": _onnxruntime, "openvino": _openvino}
    return replace(
        inference(lambda *given: torch.cat([torchvision.ops.nms(*given, each) for each in thresholds]), *inputs),
        rivals={kind: partial(forms, *inputs, thresholds) for kind, forms in rivals.items()},
    )


def cases() -> Iterator[Case]:
    for kind, threshold in ("scattered", 0.7), ("clustered", 0.5):
        name, build = f"nms in a graph, {CALLS} times {BOXES} {kind}", partial(_work, kind == "clustered", threshold)
        yield Case("ops", name, build, ("eager", "onnxruntime", "openvino", "detops"))
