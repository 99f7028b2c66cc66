"""The ways in which a compiled function can run an op. Each proves, on every call, that it was the way taken.

A module that uses the fixture ``path`` or ``lowering`` keeps the package enabled throughout, so that its tests share
their graphs. Pass them functions that are defined once, not a new lambda for each call.
"""

import contextlib
import re
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.graph import GraphLowering

import inductor_detops
from inductor_detops.decompositions import DECOMPOSITIONS
from tests.samples import OPS

_CALL_OF_AN_OP = re.compile(r"torch\.ops\.(torchvision|detops)\.\w+")


def decomposition_table():
    return {entry.op: DECOMPOSITIONS[entry.name] for entry in OPS}


class Path:
    name: str

    def __init__(self):
        #: The code of every graph so far, forward and backward.
        self.sources = []
        self._proven = set()

    def run(self, function, *args, dynamic=False):
        """``function(*args)`` as one graph."""
        with self._checked(function):
            return torch.compile(function, backend=self._backend(), fullgraph=True, dynamic=dynamic)(*args)

    def run_backward(self, function, first, *args, grad=None):
        """The result and its gradient by the first argument. By default the incoming gradient is a fixed ramp."""
        first = first.detach().requires_grad_()
        output = self.run(function, first, *args)
        with self._checked(function):
            return output.detach(), torch.autograd.grad(output, first, ramp(output) if grad is None else grad)[0]

    @contextlib.contextmanager
    def _checked(self, function):
        before = len(self.sources)
        try:
            yield
        finally:
            for source in self.sources[before:]:
                self._check(re.sub(r"(?m)^\s*#.*$", "", source))
                self._proven.add(function)
        assert function in self._proven, f"{function} was never compiled for the {self.name}"

    def _check(self, source):
        assert not _CALL_OF_AN_OP.search(source), f"an op was left to its eager kernel:\n{source}"


class Lowering(Path):
    """Inductor, onto our C++ kernels."""

    name = "lowering"

    def _backend(self):
        return "inductor"

    @contextlib.contextmanager
    def _checked(self, function):
        with mock.patch.object(GraphLowering, "save_output_code", self.sources.append), super()._checked(function):
            yield

    def _check(self, source):
        super()._check(source)
        assert re.search(r"(?m)^\s+cpp_detops_\w+\(", source), f"no kernel of ours is called:\n{source}"


class Decomposition(Path):
    """A back end that has ATen alone: the graph is traced through the decompositions and then run node by node."""

    name = "decomposition"

    def __init__(self):
        super().__init__()
        self._compiler = aot_autograd(fw_compiler=self._record, decompositions=decomposition_table())

    def _backend(self):
        return self._compiler

    def _record(self, graph, _inputs):
        self.sources.append(graph.code)
        return make_boxed_func(graph.forward)


def ramp(like):
    return torch.linspace(0.5, 1.5, like.numel()).view(like.shape).to(like.dtype)


@contextlib.contextmanager
def _opened(kind):
    torch.compiler.reset()
    with inductor_detops.enable(), torch._dynamo.config.patch(recompile_limit=64):
        yield kind()


@pytest.fixture(scope="module", params=[Lowering, Decomposition], ids=lambda kind: kind.name)
def path(request):
    with _opened(request.param) as opened:
        yield opened


@pytest.fixture(scope="module")
def lowering():
    with _opened(Lowering) as opened:
        yield opened
