"""Thresholded masks are stored as bytes."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import inductor_detops
from inductor_detops._compat.inductor import VIEWS_BYTES_AS_BOOL


class Masks(torch.nn.Module):
    def forward(self, masks, keep):
        return (masks[keep] >= 0.5)[:, None]


def inputs(keep):
    masks = torch.rand(3, 5, 37, generator=torch.Generator().manual_seed(0))
    masks[0, 0, :3] = torch.tensor([0.5, torch.nan, torch.inf])
    return masks, torch.tensor(keep, dtype=torch.bool)


def check(run):
    for keep in [1, 0, 1], [1, 0, 0], [0, 0, 0]:
        torch.testing.assert_close(run(*inputs(keep)), Masks()(*inputs(keep)))


def test_compiled():
    compiled = inductor_detops.compile(Masks(), fullgraph=True)
    _, (source,) = run_and_get_code(compiled, *inputs([1, 1, 1]))
    assert ("uint8_t" in source) == VIEWS_BYTES_AS_BOOL
    check(compiled)


def test_bytes_of_any_value():
    def masks(values, keep):
        return values[keep].bool()

    values, keep = torch.arange(555).view(3, 5, 37).byte(), torch.tensor([True, False, True])
    found = inductor_detops.compile(masks, fullgraph=True)(values, keep)
    assert found.dtype == torch.bool and torch.equal(found.view(torch.uint8), masks(values, keep).byte())


def test_a_fixed_number_of_maps_is_left_alone():
    _, (source,) = run_and_get_code(inductor_detops.compile(lambda maps: maps >= 0.5), inputs([])[0])
    assert "uint8_t" not in source


@pytest.mark.slow
def test_packaged(enabled, tmp_path):
    program = torch.export.export(Masks(), inputs([1, 1, 1]))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "masks.pt2"))
    check(torch._inductor.aoti_load_package(path))
