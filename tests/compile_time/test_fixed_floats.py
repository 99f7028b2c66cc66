"""Which floats of a detector are inputs of its graph under ``dynamic=True``."""

import re

import pytest
import torch

import inductor_detops
from tests.detectors import assert_same_detections, photograph, small_faster_rcnn


@pytest.mark.slow
@torch.no_grad()
def test_only_thresholds_are_inputs_until_another_float_changes():
    model, images, floats = small_faster_rcnn(), [photograph(size=(100, 120))], []

    def backend(graph, _):
        inputs = (node.args[0] for node in graph.graph.nodes if node.target == "item")
        floats.append({re.sub(".*modules_", "", node.name) for node in inputs if node.op == "placeholder"})
        return graph

    torch.compiler.reset()
    compiled = inductor_detops.compile(model, backend=backend, dynamic=True, fullgraph=True)
    assert_same_detections(compiled(images), model(images))
    assert floats == [{f"{part}_{name}_thresh" for part in ("rpn", "roi_heads") for name in ("score", "nms")}]

    model.transform.image_mean = [0.2, 0.456, 0.406]
    assert_same_detections(compiled(images), model(images))
    assert len(floats) == 2
