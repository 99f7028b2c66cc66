"""The end of a YOLO head: class scores joined by pixel, and a softmax over bins that one filter weighs."""

import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

import inductor_detops
from inductor_detops.convolution import choice

BINS, CLASSES = 8, 21


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.sides, self.classes = nn.Conv2d(16, 4 * BINS, 1), nn.Conv2d(16, CLASSES, 1)
        self.expectation = nn.Conv2d(BINS, 1, 1, bias=False)

    def forward(self, levels, with_logits=False):
        sides, logits = (
            torch.cat([layer(level).flatten(2) for level in levels], -1) for layer in (self.sides, self.classes)
        )
        distances = self.expectation(sides.unflatten(1, (4, BINS)).transpose(1, 2).softmax(1))[:, 0]
        rows = torch.cat([distances, logits.sigmoid()], 1)
        return rows, rows[:, 4:].amax(1), *[logits] * with_logits


@pytest.fixture(autouse=True)
def _on_our_kernel(monkeypatch):
    monkeypatch.setitem(vars(choice), "onednn_is_faster", lambda _: False)
    torch.manual_seed(0)


def levels_of(images, side):
    return [torch.randn(images, 16, side >> level, (side >> level) + 1) for level in range(3)]


def calls_of(source):
    return re.findall(r"^ +(cpp_\w+)\(", source.split("def call")[1], re.M)


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)], ids=str)
def test_the_sigmoid_is_in_the_layers_and_the_weighted_sum_in_the_softmax(dtype, dynamic):
    head, levels = Head().eval(), levels_of(2, 20)
    compiled = inductor_detops.compile(head, fullgraph=True, dynamic=dynamic)
    with torch.autocast("cpu", enabled=dtype != torch.float32):
        results, (source,) = run_and_get_code(compiled, levels)
        assert [(each.dtype, each.stride()) for each in results] == [(dtype, each.stride()) for each in head(levels)]
    tolerance = max(1e-5, torch.finfo(dtype).eps)
    torch.testing.assert_close(results, head(levels), check_dtype=False, rtol=0, atol=tolerance)
    assert sum(call.startswith("cpp_detops_convolution") for call in calls_of(source)) == 6
    assert not any("sigmoid" in call for call in calls_of(source))
    if dynamic:
        levels = levels_of(3, 28)
        torch.testing.assert_close(compiled(levels), head(levels))


@pytest.mark.slow
def test_logits_that_are_read_too_and_gradients_are_eagers():
    head, levels = Head(), levels_of(1, 8)
    compiled = inductor_detops.compile(head, fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(levels, True), head(levels, True))
    found, expected = (
        torch.autograd.grad(model(levels)[0].square().sum(), list(head.parameters())) for model in (compiled, head)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
