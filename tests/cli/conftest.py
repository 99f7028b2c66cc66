import sys
import urllib.error
from types import SimpleNamespace

import pytest
from torchvision.models import WeightsEnum

from inductor_detops.cli import main
from inductor_detops.zoo import detectors
from tests.zoo.tiny import tiny_mask_rcnn


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """An empty working folder, no network, and a tiny model under every detector's name."""

    def refuse(*args, **kwargs):
        raise urllib.error.URLError("no route to host")

    def build(name, num_classes=4, **_):
        detectors.check_name(name)
        return tiny_mask_rcnn(num_classes)

    monkeypatch.setattr(WeightsEnum, "get_state_dict", refuse)
    monkeypatch.setattr(detectors, "build_detector", build)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def detops(capsys):
    def run(*argv):
        capsys.readouterr()
        status = main([str(argument) for argument in argv])
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run


@pytest.fixture
def refused(detops):
    """Runs a command that must end with status 2 and one line, and returns that line."""

    def run(*argv):
        done = detops(*argv)
        assert (done.status, done.out) == (2, "")
        (line,) = done.err.splitlines()
        return line

    return run
