import torch
import torchvision
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import inductor_detops
from inductor_detops.ops.definition import DEFINITIONS
from inductor_detops.ops.selection import select


def test_deterministic_roi_align_on_a_gpu_stays_one_op(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch._dynamo.utils, "has_triton", lambda: True)
    with inductor_detops.enable(), FakeTensorMode():
        inputs = torch.empty(1, 4, 8, 8, device="cuda"), torch.empty(3, 5, device="cuda")
        graph = make_fx(lambda features, rois: torchvision.ops.roi_align(features, rois, 2))(*inputs).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [
        torch.ops.torchvision.roi_align.default
    ]
    backward = DEFINITIONS["torchvision::_roi_align_backward"]
    assert select(backward, torch.device("cuda")).reason.endswith("torchvision's kernel is not deterministic on cuda")
    assert select(backward, torch.device("cpu")).path == "torchvision"
