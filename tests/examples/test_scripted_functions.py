"""A graph break inside a ``torch.jit.script`` function, which is the shape of effdet's post-processing."""

import pytest
import torch
from torchvision.ops import nms

from tests.compiling import HAS_TORCHSCRIPT

pytestmark = [
    pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),
]


def best_two(boxes, scores):
    keep = nms(boxes, scores, 0.5)
    if len(keep) > 2:
        keep = keep[:2]
    return keep


def unrelated(boxes, scores):
    if scores.sum() > 0:
        boxes = boxes + 1
    return boxes * 2


def traced_ops(function):
    """What reaches a back end from the scripted function."""
    scripted, ops = torch.jit.script(function), []
    boxes, scores = torch.arange(4.0)[:, None] * 20 + torch.tensor([0, 0, 10, 10]), torch.arange(4.0)

    def record(graph, inputs):
        ops.extend(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    torch._dynamo.reset()
    found = torch.compile(lambda *args: scripted(*args), backend=record)(boxes, scores)
    torch.testing.assert_close(found, function(boxes, scores))
    return ops


def test_a_function_without_detection_ops_stays_with_torchscript(enabled):
    assert traced_ops(unrelated) == []
