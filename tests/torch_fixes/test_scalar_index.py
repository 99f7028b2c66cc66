"""Code that stock ``torch.compile`` accepts must still compile once the package is enabled."""

import pytest
import torch


def test_a_scalar_index_beyond_the_tensor_raises(enabled):
    compiled = torch.compile(lambda rows, index: rows[index] + 1, fullgraph=True)
    rows = torch.rand(10, 4)[:5]
    assert torch.equal(compiled(rows, torch.tensor(-5)), rows[0] + 1)
    for index in (5, -6):
        with pytest.raises(RuntimeError):
            compiled(rows, torch.tensor(index))
