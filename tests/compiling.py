"""Evidence of what a compiled function did: how many graphs it took, what code it became and which ops it ran."""

import contextlib
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

ROOT = Path(__file__).parents[1]
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has none


@contextlib.contextmanager
def graphs_at_most(limit):
    before = counters["stats"]["unique_graphs"]
    yield
    graphs = counters["stats"]["unique_graphs"] - before
    assert 1 <= graphs <= limit, f"{graphs} graphs"


@contextlib.contextmanager
def profiled():
    """Yields a set that holds, after the block, the name of every op that it dispatched."""
    names = set()
    with torch.autograd.profiler.profile() as profile:
        yield names
    names.update(event.name for event in profile.function_events)


@contextlib.contextmanager
def no_eager_kernels():
    """The block runs a compiled graph, and that calls no op of torchvision's or of ours through the dispatcher."""
    with profiled() as names:
        yield
    assert any("CompiledFxGraph" in name for name in names)
    dispatched = {name for name in names if name.startswith(("torchvision::", "detops::"))}
    assert dispatched <= {"detops::_checked_boxes"}, dispatched


def run_and_list_kernels(function, *args):
    """The result of the first call of a compiled function, and our kernels in the order in which it calls them."""
    result, sources = run_and_get_code(function, *args)
    return result, re.findall(r"(?m)^\s+cpp_detops_(\w+)_\d+\(", "\n".join(sources))


def run_python(script, python=sys.executable, cwd=ROOT, env=None):
    """Runs a script in a new process and returns what it printed."""
    done = subprocess.run([python, "-c", textwrap.dedent(script)], capture_output=True, text=True, cwd=cwd, env=env)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout
