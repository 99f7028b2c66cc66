"""What a compilation shows, and what it leaves of the process's state."""

import gc
import logging
import re
import sys
import threading

import pytest
import torch

import inductor_detops
from inductor_detops.compile_time import progress


class AtOnce(threading.Timer):
    def start(self):
        self.function()


def compile_a_step(compile=inductor_detops.compile):
    def step(x):
        return x.sin()

    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        compile(step)(torch.ones(3, requires_grad=True)).sum().backward()


def test_a_long_compilation_names_its_stages_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(threading, "Timer", AtOnce)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    compile_a_step()
    stages = re.findall(r"(?m)^inductor_detops: \[ *\d+ s\] (.*)$", capsys.readouterr().err)
    assert re.fullmatch(r"tracing .*step", stages[0])
    assert stages[1:] == [
        "compiling a graph of 3 nodes, or loading it from the cache",
        "generating code for the forward pass",
        "building C++ kernels",
        "generating code for the backward pass",
        "building C++ kernels",
    ]
    compile_a_step(torch.compile)
    assert "inductor_detops" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("is_long", "is_terminal", "level"),
    [(False, True, "WARNING"), (True, False, "WARNING"), (True, True, "ERROR"), (True, True, "INFO")],
)
def test_otherwise_only_the_log_has_them(monkeypatch, capsys, caplog, is_long, is_terminal, level):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    if is_long:
        monkeypatch.setattr(threading, "Timer", AtOnce)
    with caplog.at_level(level, "inductor_detops.progress"), progress.stage("first"), progress.stage("second"):
        pass
    assert not capsys.readouterr().err
    assert [(each.levelno, each.message) for each in caplog.records] == [
        (logging.INFO, name) for name in ("first", "second") if level == "INFO"
    ]


@pytest.mark.parametrize(("given", "while_compiling"), [(700, 200_000), (0, 0), (10**6, 10**6)])
def test_the_collectors_threshold_is_raised_only_while_compiling(given, while_compiling):
    seen, before = [], gc.get_threshold()

    def backend(graph, _):
        seen.append(gc.get_threshold()[0])
        raise KeyError

    torch.compiler.reset()
    gc.set_threshold(given)
    try:
        with pytest.raises(Exception, match="KeyError"):
            inductor_detops.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        assert seen == [while_compiling] and gc.get_threshold() == (given, *before[1:])
    finally:
        gc.set_threshold(*before)
