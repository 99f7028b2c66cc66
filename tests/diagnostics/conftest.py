from unittest import mock

import pytest

from inductor_detops.diagnostics import watching


@pytest.fixture
def without_inductor():
    """Graphs run as Dynamo captured them, for tests of timing that need no generated code."""
    with mock.patch.object(watching, "compile_with_inductor", lambda graph, _: graph.forward):
        yield
