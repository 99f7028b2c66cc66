import os

import pytest

# The workers fill the cores between them. Tests of threading set their own count, and the other suites have no workers.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import inductor_detops


@pytest.fixture
def enabled():
    """The package, enabled for one test."""
    with inductor_detops.enable():
        yield
