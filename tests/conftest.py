import pytest

import inductor_detops


@pytest.fixture
def enabled():
    """The package, enabled for one test."""
    with inductor_detops.enable():
        yield
