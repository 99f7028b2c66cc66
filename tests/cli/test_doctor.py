import os
import re
import subprocess
import sys
from pathlib import Path

import torch


def _results(output):
    return {name: result for result, name in re.findall(r"^(ok|note|FAILED|skipped) +(.*?)  ", output, re.MULTILINE)}


def _doctor(**variables):
    argv = [sys.executable, "-m", "inductor_detops", "doctor"]
    done = subprocess.run(argv, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    return done.stdout


def test_a_healthy_machine(detops):
    done = detops("doctor")
    assert done.status == 0, done.out
    checks = ["torch", "cache folder", "torchvision", "C++ compiler", "vector instructions", "GPU"]
    checks += ["ops", "stand-ins", "compilation"]
    assert "kernels for nms, batched_nms" in done.out and "fit torchvision" in done.out
    assert list(_results(done.out)) == checks
    assert torch.__version__ in done.out and "on the C++ kernel, equal to eager" in done.out


def test_an_unsupported_torch(detops, refused, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.0")
    done = detops("doctor")
    assert (done.status, _results(done.out)["torch"], _results(done.out)["compilation"]) == (1, "FAILED", "skipped")
    assert "pip install" in done.out and "pip install" in refused("run", "photo.png")


def test_a_missing_compiler():
    output = _doctor(CXX="no-such-compiler")
    assert (_results(output)["C++ compiler"], _results(output)["compilation"]) == ("FAILED", "skipped")
    assert "set CXX" in output


def test_an_unusable_cache_folder():
    Path("file").touch()
    output = _doctor(TORCHINDUCTOR_CACHE_DIR="file/cache")
    assert _results(output)["cache folder"] == "FAILED" and "Set TORCHINDUCTOR_CACHE_DIR" in output
