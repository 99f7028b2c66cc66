import pytest
import torch


def pytest_pycollect_makemodule():
    pytest.importorskip("triton")


@pytest.fixture(scope="session")
def gpu():
    for kind in ("cuda", "xpu"):
        if torch.get_device_module(kind).is_available():
            return torch.device(kind, torch.get_device_module(kind).current_device())
    pytest.skip("there is no GPU on this machine")
