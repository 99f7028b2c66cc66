"""The Triton kernels as paths for the reported cases: in the interpreter, and compiled on a GPU."""

import contextlib
import re

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import inductor_detops
from tests import paths
from tests.gpu_kernels.inputs import KERNELS, map_tensors, moved
from tests.gpu_kernels.interpreter import interpreted


class _OnKernels(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if isinstance(target, torch._ops.OpOverload) and target.name() in KERNELS:
            return interpreted(target.name(), *args)
        return super().call_function(target, args, kwargs)


class Interpreted(paths.Path):
    """The traced graph runs node by node, with each detection op on its Triton kernels."""

    name = "interpreter"

    def __init__(self):
        super().__init__()
        self._compiler = aot_autograd(fw_compiler=self._record)

    def _backend(self):
        return self._compiler

    def _record(self, graph, _inputs):
        self.sources.append(graph.code)
        return make_boxed_func(_OnKernels(graph).run)

    def _check(self, source):
        called = {f"{space}::{op}" for space, op in re.findall(r"torch\.ops\.(torchvision|detops)\.(\w+)", source)}
        assert called and called <= set(KERNELS), source


class OnGpu(paths.Lowering):
    """Inductor, onto our Triton kernels. Arguments and results stay on the CPU, as the cases expect."""

    name = "GPU"

    def __init__(self, device):
        super().__init__()
        self.device = device

    def run(self, function, *args, dynamic=False):
        on_gpu = map_tensors(
            lambda tensor: tensor.to(self.device) if tensor.requires_grad else moved(tensor, self.device), args
        )
        autocast = torch.autocast(self.device.type, torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))
        with autocast:
            return map_tensors(torch.Tensor.cpu, super().run(function, *on_gpu, dynamic=dynamic))

    def _check(self, source):
        paths.Path._check(self, source)
        has_no_rois = re.search(r"\(0, (5|\d+, \d+, \d+)\)", source)
        assert has_no_rois or re.search(r"\bdetops_\w+\.run\(", source), f"no kernel of ours is called:\n{source}"


@contextlib.contextmanager
def opened(path):
    torch.compiler.reset()
    settings = inductor_detops.Settings(gpu_kernels="triton")
    with inductor_detops.enable(settings), torch._dynamo.config.patch(recompile_limit=64):
        yield path
