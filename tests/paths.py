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
from torch.utils._pytree import tree_leaves, tree_map_only

import inductor_detops
from inductor_detops.deploy import decomposition_table
from tests.deploy.alone import build_package, kernels_in

_CALL_OF_AN_OP = re.compile(r"torch\.ops\.(torchvision|detops)\.\w+")


class Call(torch.nn.Module):
    """A function as the module that export needs."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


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


class Package:
    """One AOTInductor package for many kinds of call, each with any number of boxes or RoIs.

    A package has no backward pass, so gradients are those of the exported program.
    """

    name = "package"

    def __init__(self, calls, file):
        calls = {self._kind(function, args): (function, args) for function, args in calls}
        self._kinds, self._programs = list(calls), {}
        self._examples = [[tensor.contiguous().clone() for tensor in _tensors(args)] for _, args in calls.values()]
        shapes = [[{0: torch.export.Dim.DYNAMIC} if t.dim() < 3 else None for t in group] for group in self._examples]
        for kind, group in zip(self._kinds, shapes, strict=True):
            if torch.ops.torchvision.deform_conv2d.default in kind:
                group[:] = [None] * len(group)
        functions = [_of_tensors(*call) for call in calls.values()]
        every = Call(lambda *groups: [function(*group) for function, group in zip(functions, groups, strict=True)])
        build_package(torch.export.export(every, tuple(self._examples), dynamic_shapes=(tuple(shapes),)), file)
        self.sources = sorted(kernels_in(file))
        assert set(self.sources) == {"deform_conv2d", "nms", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool"}
        self._package = torch._inductor.aoti_load_package(file)

    @staticmethod
    def _kind(function, args):
        def kind(leaf):
            return (leaf.dtype, leaf.shape[leaf.dim() < 3 :]) if torch.is_tensor(leaf) else leaf

        return function, *map(kind, tree_leaves(args))

    def run(self, function, *args, dynamic=False):
        if not dynamic:
            self._exported(function, args)  # Wrong shapes are refused while tracing.
        place = self._kinds.index(self._kind(function, args))
        return self._package(*self._examples[:place], _tensors(args), *self._examples[place + 1 :])[place]

    def run_backward(self, function, first, *args, grad=None):
        output, first = self.run(function, first, *args, dynamic=True), first.detach().requires_grad_()
        again = self._exported(function, (first, *args))(first, *_tensors(args))
        return output, torch.autograd.grad(again, first, ramp(output) if grad is None else grad)[0]

    def _exported(self, function, args):
        key = self._kind(function, args), *(tensor.shape for tensor in _tensors(args))
        if key not in self._programs:
            self._programs[key] = torch.export.export(Call(_of_tensors(function, args)), tuple(_tensors(args))).module()
        return self._programs[key]


def _tensors(args):
    return [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)]


def _of_tensors(function, args):
    """``function`` with all of ``args`` fixed but the tensors."""

    def call(*tensors):
        given = iter(tensors)
        return function(*tree_map_only(torch.Tensor, lambda _: next(given), args))

    return call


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
