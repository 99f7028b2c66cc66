"""Single fixes beside the rest of the package, and beside models that do not need them."""

import logging

import pytest
import torch

import inductor_detops
from tests.compiling import profiled, run_and_list_kernels
from tests.paths import Call
from tests.torch_fixes.faults import (
    FIXES,
    Padded,
    Scaling,
    convolution_lowering,
    fullgraph_threads,
    pieces_under_ddp,
    retry,
)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.mark.slow
def test_our_convolution_on_sizes_that_depend_on_data(enabled):
    convolution_lowering()


def test_two_threads_on_a_model_of_ours_leave_other_models_compiling():
    fullgraph_threads(inductor_detops.compile)


def test_a_retry_is_logged(enabled, caplog):
    with caplog.at_level(logging.WARNING, "inductor_detops"):
        retry()
    assert ("failed on a data-dependent number in crop" in caplog.text) == FIXES["retry"].needed()


def test_a_model_with_no_data_dependent_size_is_cut_as_on_stock():
    stock = pieces_under_ddp(Call(Scaling().body))
    assert pieces_under_ddp(Call(Scaling().body), inductor_detops.compile) == stock > 2
    with inductor_detops.enable():
        assert pieces_under_ddp(Call(Scaling().body)) == stock


@torch.no_grad()
@torch._inductor.config.patch(freezing=True)
def test_freezing_packs_only_the_layers_that_are_not_ours():
    model, image = Padded().eval(), torch.randn(8, 9, 11)
    compiled = inductor_detops.compile(model, fullgraph=True)
    result, kernels = run_and_list_kernels(compiled, image)
    with profiled() as names:
        compiled(image)
    torch.testing.assert_close(result, model(image))
    assert kernels == ["convolution"] and "mkldnn::_convolution_pointwise" in names
