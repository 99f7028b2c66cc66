"""Which of Inductor's loops keep their vectors."""

import pytest
import torch
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.utils import run_and_get_code

import inductor_detops

slow = pytest.mark.slow


def gathered(values, rows):
    return (values[rows] * 0.5).exp().sin() + 1


def filtered(values, _):
    return (values[values > 0] * 0.5).exp().sin() + 1


def is_vectorised(compile, function, shape, **options):
    torch.compiler.reset()
    values, rows = torch.randn(shape), torch.randperm(shape[0])
    result, (code,) = run_and_get_code(compile(function, fullgraph=True, **options), values, rows)
    torch.testing.assert_close(result, function(values, rows))
    return ".sin()" in code


@pytest.mark.skipif(not pick_vec_isa(), reason="no vector instructions")
@pytest.mark.parametrize(
    ("function", "shape", "options", "has_vectors"),
    [
        (gathered, (1000,), {}, False),
        (gathered, (100, 64), {}, True),
        pytest.param(gathered, (100_000,), {}, True, marks=slow),
        pytest.param(gathered, (1000,), {"dynamic": True}, True, marks=slow),
        pytest.param(gathered, (1000,), {"options": {"cpp.enable_tiling_heuristics": False}}, True, marks=slow),
        pytest.param(filtered, (1000,), {}, False, marks=slow),
        pytest.param(filtered, (100_000,), {}, True, marks=slow),
    ],
)
def test_only_short_loops_over_narrow_rows_are_scalar(function, shape, options, has_vectors):
    assert is_vectorised(inductor_detops.compile, function, shape, **options) == has_vectors


@slow
@pytest.mark.skipif(not pick_vec_isa(), reason="no vector instructions")
def test_stock_inductor_vectorises_them():
    assert is_vectorised(torch.compile, gathered, (1000,))
