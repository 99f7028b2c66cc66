"""The public ops in eager, with the package off, on each implementation in turn."""

import pytest

from inductor_detops.ops import native


def _interpreted(name, *args):
    pytest.importorskip("triton")
    from tests.gpu_kernels.interpreter import interpreted

    return interpreted(name, *args)


@pytest.fixture(params=["C++", "decomposition", "Triton"])
def implementation(request, monkeypatch):
    """Its name. The test fails unless an op reaches the C++ kernel, or what has been put in its place."""
    run, calls = (
        {
            "C++": native.run,
            "decomposition": lambda op, *args: op.load("decomposition")(*args),
            "Triton": lambda op, *args: _interpreted(op.name, *args),
        }[request.param],
        [],
    )
    monkeypatch.setattr(native, "run", lambda op, *args: calls.append(op.name) or run(op, *args))
    yield request.param
    assert calls


on_a_cpu = pytest.mark.parametrize("implementation", ["C++", "decomposition"], indirect=True)
in_cpp = pytest.mark.parametrize("implementation", ["C++"], indirect=True)
