import pytest
import torch

import inductor_detops


def _select_twice(values, labels):
    return values[labels >= 0].square().sum() + values[torch.where(labels >= 0)[0]].exp().sum()


def test_two_selections_by_equal_masks_in_a_training_graph():
    values, labels = torch.linspace(0, 1, 5, requires_grad=True), torch.tensor([0, -1, 2, 1, -1])

    def gradient(function):
        return torch.autograd.grad(function(values, labels), values)

    with inductor_detops.enable():
        torch.testing.assert_close(gradient(torch.compile(_select_twice, fullgraph=True)), gradient(_select_twice))
    # When stock PyTorch passes this, `_compat/merged_sizes.py` can go.
    with pytest.raises(RuntimeError, match=r"u\d+ not in"):
        gradient(torch.compile(_select_twice, fullgraph=True))
