import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import FrozenBatchNorm2d

from benchmarks import layers


def test_each_distinct_convolution_is_found_with_what_follows_it():
    shared = nn.SiLU(inplace=True)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), shared),
        *(BasicBlock(8, 8, norm_layer=FrozenBatchNorm2d) for _ in range(2)),
        *(nn.Conv2d(8, 8, 3, dilation=2, groups=8, bias=False), nn.BatchNorm2d(8), shared),
        *(nn.ConvTranspose2d(8, 4, 2, 2), nn.MaxPool2d(2), nn.ReLU()),
    ).eval()
    assert list(map(str, layers.layers_of(model, lambda: model(torch.rand(1, 3, 16, 20))))) == [
        "1×3×16×20 to 8, 3×3, stride 2, bias, SiLU",
        "1×8×8×10 to 8, 3×3, FrozenBatchNorm2d, ReLU",
        "1×8×8×10 to 8, 3×3, FrozenBatchNorm2d, residual, ReLU",
        "1×8×8×10 to 8, 3×3, padding 0, dilation 2, 8 groups, BatchNorm2d, SiLU",
        "1×8×4×6 to 4, 2×2 transposed, stride 2, padding 0, bias",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "is_bound"), [(0.9, True), (1.05, False)])
def test_stock_is_compiled_only_if_its_bound_beats_us(monkeypatch, seconds, is_bound):
    results = []

    def in_turn(turns, stock, detops):
        results.append((stock(), *detops()))
        return {"stock": {"seconds": [1]}, "detops": {"seconds": [seconds]}}

    monkeypatch.setattr(layers, "_in_turn", in_turn)
    layer = layers.Layer((1, 64, 24, 24), 64, (3, 3), (1, 1), (1, 1), (1, 1), 1, False, True, None, True, "ReLU")
    figures = layers.measure(layer, 1)
    assert figures["stock_is_bound"] == is_bound and figures["our_kernel"] and len(results) == 2 - is_bound
    bound, ours = results[0]
    assert bound.is_contiguous(memory_format=torch.channels_last) and bound.min() < 0 == ours.min()
    for (stock,), ours in results[1:]:
        torch.testing.assert_close(stock, ours, rtol=0, atol=1e-4)
