"""Layers that stay with oneDNN, and get its fusions."""

import copy
import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d

import inductor_detops
from inductor_detops._compat.toolchain import onednn_fuses
from inductor_detops.convolution import choice
from tests.convolution.test_layers import ACTIVATIONS, Model, check, conv, image

pytestmark = pytest.mark.skipif(not onednn_fuses(torch.float32), reason="this torch has no oneDNN")
FUSED = "torch.ops.mkldnn._convolution_pointwise"


def with_drawn_norms(model):
    for name, tensor in model.state_dict().items():
        if re.search(r"bn|running", name) and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return model.eval()


@torch.no_grad()
def test_narrow_groups_with_each_activation():
    torch.manual_seed(0)
    layers = [nn.Sequential(conv(16, 16, 3, groups=4), nn.BatchNorm2d(16), each) for each in ACTIVATIONS]

    def function(layers, x):
        return [*(layer(x) for layer in layers), (layers[0][:2](-x) + x).relu(), layers[1](x * 2) + x]

    model, input = with_drawn_norms(Model(function, *layers)), 4 * image(2, 16, 7, 9)
    compiled, ours, others = check(model, input)
    # Leaky ReLU, hard-swish, SiLU and both GELUs, and the norm before a residual.
    assert ours == 0 and others.count(f"{FUSED}.default") == 6
    input[0, 0, 0, 0] = torch.nan
    layers[-1][0].weight.data.neg_(), layers[-2][1].running_mean.data.add_(1)
    torch.testing.assert_close(compiled(input), model(input), equal_nan=True)


def test_what_its_fused_op_would_get_wrong():
    def layers(x, weight, terms, grey):
        return [
            F.silu(F.conv2d(x, weight, terms[:, 0], padding=1, groups=4)),
            F.silu(F.conv2d(x, weight, terms[0, :1].expand(8), groups=4)),
            F.silu(F.conv2d(x, weight, stride=2, groups=4) + terms[:, 1].view(1, 8, 1, 1)),
            F.silu(F.conv2d(x[:, :, :1, :1].contiguous(), weight, padding=2, groups=4)),
            F.silu(F.conv2d(grey, weight[:, :1].contiguous(), padding=6, dilation=6)),
        ]

    torch.manual_seed(0)
    inputs = torch.randn(2, 8, 6, 6), torch.randn(8, 2, 3, 3), torch.randn(8, 2), torch.randn(2, 1, 8, 8)
    torch.testing.assert_close(inductor_detops.compile(layers, fullgraph=True)(*inputs), layers(*inputs))


class Selecting(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, images, chosen):
        return self.block(images[chosen])


@pytest.mark.slow
@pytest.mark.skipif(not onednn_fuses(torch.bfloat16), reason="oneDNN has no bf16 on this CPU")
@pytest.mark.parametrize(("norm", "fused"), [(nn.BatchNorm2d, 3), (FrozenBatchNorm2d, 2)])
@torch.no_grad()
def test_bf16_as_on_a_cpu_with_amx(monkeypatch, norm, fused):
    monkeypatch.setitem(vars(choice), "onednn_is_faster", lambda _: True)
    torch.manual_seed(0)
    model, images = with_drawn_norms(Selecting(Bottleneck(64, 16, norm_layer=norm))), image(5, 64, 9, 8).bfloat16()
    model.block.relu = nn.SiLU()
    compiled = inductor_detops.compile(model, fullgraph=True)
    with torch.autocast("cpu"), torch._inductor.config.patch(fx_graph_cache=False):
        _, (source,) = run_and_get_code(compiled, images, torch.arange(5) < 3)
        assert source.count(f"= {FUSED}") == fused and "cpp_detops" not in source
        for count in 5, 1, 0:
            inputs = images, torch.arange(5) < count
            result, expected = compiled(*inputs), model(*inputs)
            exact = copy.deepcopy(model).double()(images.double(), inputs[1])
            assert result.dtype == expected.dtype and (result - exact).norm() <= (expected - exact).norm()
