"""explain() on stock PyTorch enables the package for a moment, and must leave stock compiling as it was."""

import pytest
import torch
import torchvision
from torch._subclasses import FakeTensorMode

import inductor_detops


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_stock_compiling_works_after_disable(name):
    with inductor_detops.enable():
        pass
    op = getattr(torchvision.ops, name)
    features, rois = torch.rand(1, 4, 8, 8, requires_grad=True), torch.tensor([[0.0, 1, 1, 6, 6]])
    pooled = torch.compile(lambda *args: op(*args, 2), backend="aot_eager", fullgraph=True)(features, rois)
    torch.testing.assert_close(pooled, op(features, rois, 2))
    pooled.sum().backward()
    with FakeTensorMode() as mode:
        features, rois = mode.from_tensor(features), mode.from_tensor(rois)
        (gradient,) = torch.autograd.grad(op(features, rois, 2).square().sum(), features, create_graph=True)
        with pytest.raises(RuntimeError, match="double backwards"):
            gradient.sum().backward()
