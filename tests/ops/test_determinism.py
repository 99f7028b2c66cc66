import torch
import torchvision
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_detops.ops.eager import why_not_torchvision
from inductor_detops.ops.registration import DEFINITIONS


def test_deterministic_roi_align_on_a_gpu_stays_one_op(enabled, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setitem(torchvision.ops.roi_align.__globals__, "is_compile_supported", lambda _: True)
    with FakeTensorMode():
        inputs = torch.empty(1, 4, 8, 8, device="cuda"), torch.empty(3, 5, device="cuda")
        graph = make_fx(lambda features, rois: torchvision.ops.roi_align(features, rois, 2))(*inputs).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [
        torch.ops.torchvision.roi_align.default
    ]
    backward = DEFINITIONS["torchvision::_roi_align_backward"]
    assert why_not_torchvision(backward, torch.device("cuda")) == "torchvision's kernel is not deterministic on cuda"
    assert why_not_torchvision(backward, torch.device("cpu")) is None
