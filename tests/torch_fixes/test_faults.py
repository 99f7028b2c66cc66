"""Each fix's fault: stock PyTorch has it in just the versions that the fix names, and with the package it is gone.

When a first half fails on a new torch, give the fix an ``until``.
"""

import contextlib

import pytest
import torch

import inductor_detops
from tests.torch_fixes.faults import FAULTS, FIXES, stale_kernels


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def test_every_fix_has_its_fault_here():
    assert set(FAULTS) == set(FIXES)


@pytest.mark.parametrize(("check", "message"), FAULTS.values())
def test_stock_pytorch_has_the_fault_where_the_fix_says(check, message):
    has_it = FIXES[check.__name__].needed() or check is stale_kernels  # Its probe asks whether the fault matters.
    capturing = torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
    with capturing, pytest.raises(Exception, match=message) if has_it else contextlib.nullcontext():
        check()


# test_stale_kernels.py has the other half of that one.
@pytest.mark.parametrize(("check", "_"), [row for name, row in FAULTS.items() if name != "stale_kernels"])
def test_with_the_package_it_is_gone(check, _):
    with inductor_detops.enable(inductor_detops.Settings(fast_convolution=False)):
        check()
