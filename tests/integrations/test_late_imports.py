"""An integration waits for its library, and imports none."""

import sys

import pytest
import torch

import inductor_detops
from inductor_detops.extension import register_integration
from inductor_detops.integrations.integration import INTEGRATIONS
from tests.compiling import run_python
from tests.paths import Call


@pytest.fixture
def latecomer(monkeypatch, tmp_path):
    (tmp_path / "latecomer.py").write_text("def double(x):\n    return x + x\n")
    monkeypatch.syspath_prepend(tmp_path)
    integration = register_integration("latecomer", versions="1")
    integration.stand_in("latecomer:double")(lambda x: x * 2)
    yield
    INTEGRATIONS.remove(integration)
    del sys.modules["latecomer"]


@pytest.mark.parametrize("way", ["compile", "export"])
def test_a_library_that_is_imported_after_enabling(latecomer, enabled, way):
    assert "latecomer" not in sys.modules
    import latecomer

    model, graphs = Call(lambda x: latecomer.double(x)), []
    if way == "export":
        graphs.append(torch.export.export(model, (torch.ones(2),)).graph)
    else:
        torch.compile(model, backend=lambda module, _: graphs.append(module.graph) or module)(torch.ones(2))
    assert "mul" in str(graphs[0])


def test_no_library_is_imported_for_the_integrations():
    script = """
        import sys, torch, inductor_detops
        inductor_detops.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    inductor_detops.compile(print)  # It registers them here too.
    libraries = {known.library for known in INTEGRATIONS} - {"torchvision"}
    assert {"detectron2", "mmcv", "mmdet", "transformers", "ultralytics"} <= libraries
    assert not libraries & set(run_python(script).split())
