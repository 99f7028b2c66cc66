import copy

import pytest
import torch

from tests.compiling import HAS_TORCHSCRIPT


def test_one_value_a_channel_is_refused_when_the_graph_runs(enabled):
    norm, rows = torch.nn.BatchNorm1d(3), torch.randn(4, 3)

    def normalise(first, second):
        return norm(torch.cat([rows[first], rows[second]]))

    compiled, masks = torch.compile(normalise, fullgraph=True), [torch.arange(4) < count for count in range(3)]
    torch.testing.assert_close(compiled(masks[1], masks[2]), normalise(masks[1], masks[2]))
    with pytest.raises(RuntimeError, match=r"Ne\(.*, 1\)"):
        compiled(masks[1], masks[0])
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        normalise(masks[1], masks[0])
    if HAS_TORCHSCRIPT:
        torch.testing.assert_close(torch.jit.script(norm)(rows), norm(rows))


@pytest.mark.parametrize("options", [{}, {"affine": False, "track_running_stats": False}])
def test_training_mode_batch_norm_on_a_selection(enabled, options):
    torch.manual_seed(0)
    ours, images = torch.nn.BatchNorm2d(3, **options), torch.randn(4, 3, 2, 2, requires_grad=True)
    eagers = copy.deepcopy(ours)

    def normalise(norm, chosen):
        return norm(images[chosen] * 2 + 1)

    def step(function, norm, chosen):
        result = function(norm, chosen)
        return result, torch.autograd.grad(result.sin().sum(), [images, *norm.parameters()]), norm.state_dict()

    compiled = torch.compile(normalise, fullgraph=True, backend="aot_eager")
    for count in (2, 0, 1, 4):
        chosen = torch.arange(4) < count
        torch.testing.assert_close(step(compiled, ours, chosen), step(normalise, eagers, chosen))
