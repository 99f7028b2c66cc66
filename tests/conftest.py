import os

import pytest

# Workers run side by side, and OpenMP threads that wait for each other on shared cores waste most of their time.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import inductor_detops


@pytest.fixture
def enabled():
    """The package, enabled for one test."""
    with inductor_detops.enable():
        yield
