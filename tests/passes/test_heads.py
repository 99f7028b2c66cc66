"""The rewrites of an RoI head's layers."""

import pytest
import torch
from torch import nn
from torchvision.ops import roi_align

from tests.compiling import profiled, run_and_list_kernels
from tests.threads import on_threads

LIBRARY = {"aten::convolution", "aten::addmm"}


@pytest.fixture(autouse=True)
def _seeded(enabled):
    torch.manual_seed(0)


def run(function, *args):
    """Our kernels, and the library's, that the compiled function runs. Its result is eager's."""
    compiled = torch.compile(function, fullgraph=True)
    result, kernels = run_and_list_kernels(compiled, *args)
    torch.testing.assert_close(result, function(*args))
    with profiled() as names:
        compiled(*args)
    return compiled, kernels, names & LIBRARY


@torch.no_grad()
def test_a_mask_head_computes_one_channel_for_each_detection():
    spread, predict = nn.ConvTranspose2d(16, 24, (2, 3), (2, 3)), nn.Conv2d(24, 9, 1)

    def masks(features, labels):
        found = labels != 0
        features, labels = features[found], labels[found]
        return predict(spread(features).relu()).sigmoid()[torch.arange(labels.shape[0]), labels]

    features = torch.randn(4, 16, 5, 6)
    compiled, kernels, library = run(masks, features, torch.tensor([3, 0, 8, -2]))
    assert (kernels, library) == (["convolution"] * 2, set())  # A call for each row of the window.
    for labels in torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]):
        torch.testing.assert_close(compiled(features, labels), masks(features, labels))
    # Inductor checks an index inside its kernel, and with more threads that is inside an OpenMP region.
    one_thread = torch._inductor.config.patch({"cpp.threads": 1})  # torch 2.11's cache ignores the process's count.
    with on_threads(1), one_thread, pytest.raises(RuntimeError, match="out of bounds"):
        compiled(features, torch.tensor([1, 9, 1, 1]))


@torch.no_grad()
def test_layers_that_only_look_like_a_mask_head_stay_whole():
    def selections(features, weight, labels):
        layers = [torch.conv2d(features, weight * scale) for scale in (1, 2, 3)]
        rows = torch.arange(4)
        return layers[0][rows.flip(0), labels], layers[1][rows, labels], layers[1], layers[2][rows[:, None], labels]

    _, kernels, _ = run(selections, torch.randn(4, 16, 5, 6), torch.randn(9, 16, 1, 1) / 4, torch.tensor([3, 0, 8, 2]))
    assert kernels == ["convolution"] * 3


def test_a_transposed_layer_of_any_size_and_its_gradients():
    spread, overlapping = nn.ConvTranspose2d(8, 8, 2, 2, bias=False), nn.ConvTranspose2d(8, 3, 4, 2)

    def step(function, features):
        result = function(features)
        return result, torch.autograd.grad(result.sin().sum(), [features, spread.weight])

    model = nn.Sequential(spread, overlapping)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    features = torch.randn(2, 8, 5, 7, requires_grad=True)
    assert run_and_list_kernels(compiled, features)[1] == ["convolution"] * 2
    for size in (5, 7), (3, 4):
        features = torch.randn(2, 8, *size, requires_grad=True)
        torch.testing.assert_close(step(compiled, features), step(model, features))


@torch.no_grad()
def test_linear_layers_run_on_our_kernel_only_behind_roi_align():
    head, other = nn.Sequential(nn.Flatten(), nn.Linear(72, 70), nn.ReLU(), nn.Linear(70, 9)), nn.Linear(10, 80)

    def layers(features, rois):
        return head(roi_align(features, rois[rois[:, 3] > 2], 3)), other(features.view(-1, 10))

    features, rois = torch.randn(1, 8, 10, 10), torch.rand(20, 5) * torch.tensor([0, 2, 2, 9, 9])
    compiled, kernels, library = run(layers, features, rois)
    assert (kernels, library) == (["roi_align", "convolution", "convolution"], {"aten::addmm"})
    torch.testing.assert_close(compiled(features, rois * 0), layers(features, rois * 0))


@torch.no_grad()
def test_a_product_that_is_added_to_a_whole_matrix_is_no_layer():
    def accumulate(features, rois, weight):
        rows = roi_align(features, rois[rois[:, 3] > 2], 3).flatten(1)
        return torch.addmm(rows, rows, weight)

    inputs = torch.randn(1, 8, 10, 10), torch.rand(20, 5) * torch.tensor([0, 2, 2, 9, 9]), torch.randn(72, 72) / 8
    assert run(accumulate, *inputs)[1] == ["roi_align"]
