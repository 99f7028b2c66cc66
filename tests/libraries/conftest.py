import os
import tempfile

import pytest
import torch

os.environ["YOLO_OFFLINE"] = "1"
os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())


@pytest.fixture(autouse=True)
def fresh_and_without_gradients():
    torch.compiler.reset()
    with torch.no_grad():
        yield
