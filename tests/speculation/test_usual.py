"""The side that is guessed for each way to write a condition."""

import pytest
import torch

from inductor_detops.speculation.usual import usual

CONDITIONS = {
    "len(kept) == 0": False,
    "kept.numel() > 0": True,
    "kept.shape[0] < 2": False,
    "kept.size(0) > 30": False,
    "len(kept) + len(scores[~mask]) == 0": False,
    "len(torch.ops.torchvision.nms(scores.repeat(200).view(-1, 4), scores.repeat(50), 0.5)[:100]) < 100": False,
    "len(torch.ops.torchvision.nms(kept[:, None].expand(-1, 4), kept, 0.5)[:100]) < 100": True,
    "mask.sum() == 0": False,
    "mask.sum().item() > 0": True,
    "int(mask.sum()) > 1000": False,
    "torch.count_nonzero(mask) >= 1": True,
    "torch.any(mask)": True,
    "mask.any().item()": True,
    "torch.isfinite(scores).all()": True,
    "torch.isfinite(scores.sum())": True,
    "(~scores.isfinite()).any()": False,
    "(scores.isnan() | scores.isinf()).any()": False,
    "(scores.isfinite() & mask).all()": True,
    "scores.isnan().sum() > 0": False,
    "scores.sum() > 0": None,
    "scores.max() > 0.5": None,
    "scores.argmax().item() == 0": None,
    "scores.sum().item() > 1": None,
    "mask[0]": None,
    "[" + "scores := scores * (2 - scores), " * 40 + "][-1].isinf().any() | (scores > 0).any()": True,
}


@pytest.mark.parametrize(("condition", "side"), CONDITIONS.items(), ids=lambda value: str(value)[:60])
def test_the_usual_side(condition, side, enabled):
    found, names = [], {"torch": torch}
    exec(f"def f(scores):\n mask = scores > 0.5\n kept = scores[mask]\n return ({condition}),", names)

    def backend(module, inputs):
        found.append(usual(module.graph.output_node().args[0][0]))
        return module.forward

    torch.compile(names["f"], backend=backend, fullgraph=True)(torch.rand(40))
    assert found == [side]
