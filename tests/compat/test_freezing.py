import pytest
import torch
from torch import nn

import inductor_detops
from tests.compiling import profiled, run_and_list_kernels


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.grouped = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3, groups=2)

    def forward(self, image):
        batch = image.new_zeros(1, 8, 16, 16)
        batch[0, :, :9, :11].copy_(image)
        return self.grouped(batch).relu() + self.dense(batch).relu()


@torch.no_grad()
@torch._inductor.config.patch(freezing=True)
def test_freezing_packs_only_the_layers_that_are_not_ours():
    torch.manual_seed(0)
    model, image = Padded().eval(), torch.randn(8, 9, 11)
    with inductor_detops.enable():
        compiled = torch.compile(model, fullgraph=True)
        result, kernels = run_and_list_kernels(compiled, image)
        with profiled() as names:
            compiled(image)
    torch.testing.assert_close(result, model(image))
    assert kernels == ["convolution"] and "mkldnn::_convolution_pointwise" in names
    # When stock PyTorch passes this, the mend in `_compat/freezing.py` can go.
    with pytest.raises(RuntimeError, match="cannot recompute metadata"):
        torch.compile(model, fullgraph=True)(image)
