"""The ops that keep torchvision's kernel stay inside one graph, and the fallback is logged."""

import logging

import pytest
import torch
import torchvision  # noqa: F401 (it defines the ops)

from tests.compiling import run_and_list_kernels
from tests.samples import assert_matches

ops = torch.ops.torchvision
BOXES = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 10]], dtype=torch.uint8)
ROTATED = torch.tensor([[5, 5, 4, 6, 30.0], [6, 5, 4, 4, -10], [50, 50, 2, 2, 0]])
IMAGE = torch.arange(128, dtype=torch.uint8).reshape(1, 2, 8, 8)
CALLS = {
    "one survivor": ("qnms", (BOXES, torch.tensor([9, 8], dtype=torch.uint8), 0.5)),
    "qroi_align": (
        "qroi_align",
        (IMAGE, torch.tensor([[0, 1, 1, 6, 6]], dtype=torch.uint8), 0.5, 0, 1.0, 0, 1.0, 2, 3, 2, False),
    ),
}


@pytest.mark.parametrize(("name", "arguments"), CALLS.values(), ids=CALLS)
def test_one_graph_on_torchvisions_kernel(enabled, caplog, name, arguments):
    if not hasattr(ops, name):
        pytest.skip(f"this torchvision has no {name}")
    op = getattr(ops, name).default
    torch.library.opcheck(op, arguments)
    with torch._inductor.config.patch(fx_graph_cache=False), caplog.at_level(logging.WARNING, "inductor_detops"):
        result = torch.compile(lambda *given: op(*given), fullgraph=True)(*arguments)
    torch.testing.assert_close(result, op(*arguments), rtol=0, atol=0)
    assert f"torchvision::{name} on cpu falls back to torchvision: inductor_detops has no kernel" in caplog.text


@pytest.mark.skipif(not hasattr(ops, "box_iou_rotated"), reason="this torchvision has no box_iou_rotated")
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)], ids=str)
def test_its_rotated_iou_gets_our_kernel(enabled, dtype):
    op, arguments = ops.box_iou_rotated.default, (ROTATED.to(dtype), ROTATED[:2].to(dtype))
    torch.library.opcheck(op, arguments)
    result, kernels = run_and_list_kernels(torch.compile(lambda *given: op(*given), fullgraph=True), *arguments)
    assert kernels == ["rotated_iou"]
    assert_matches(result, op(*arguments))
