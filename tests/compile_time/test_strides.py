"""The shortcut to an index's stride gives what Inductor's own way does."""

import pytest
import sympy
from torch._inductor.codegen import cpp
from torch.utils._sympy.functions import FloorDiv, Max, ModularIndexing

import inductor_detops

x, y, size = sympy.symbols("x y size", integer=True, nonnegative=True)
ROWS = y * Max(1, FloorDiv(size + 1, 2)) + ModularIndexing(y, 3, size)


@pytest.mark.parametrize(
    "index",
    [
        sympy.Integer(3),
        size >= 3,
        ROWS,
        ROWS + x,
        ROWS - 4 * x,
        x + x * size + ROWS,
        x * (size + y),
        size * (x + y),
        x * x + ROWS,
        ROWS + FloorDiv(x, 16),
        x + ROWS + 7 * FloorDiv(x, 3),
        ModularIndexing(x, 1, 32) + size * FloorDiv(x, 32) + ROWS,
        ModularIndexing(x + y, 1, 32),
    ],
    ids=str,
)
def test_strides_are_inductors(index):
    cases = [(index, variable, *lanes) for variable in (x, y) for lanes in ((), (16,))]
    expected = [cpp.stride_at_vec_range(*case) for case in cases]
    with inductor_detops.enable():
        found = [cpp.stride_at_vec_range(*case) for case in cases]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == theirs if theirs.is_number else sympy.simplify(ours - theirs) == 0


def test_a_linear_index_is_not_simplified(enabled, monkeypatch):
    monkeypatch.delattr(sympy, "simplify")
    assert cpp.stride_at_vec_range(ROWS + 5 * size * x, x, 16) == 5 * size
