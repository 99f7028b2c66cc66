"""Inductor's GPU path with no GPU: its CUDA wrapper as text, and the same lowerings run on CPU tensors."""

import ast
import contextlib
import re
import types
import uuid
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import fake_tensor_prop
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.utils import _triton

from inductor_detops import lowerings
from inductor_detops.activation import changes  # noqa: F401 (a pass imported under a patch of `choose` would keep it)
from inductor_detops.ops.selection import Choice
from tests.gpu_kernels.interpreter import interpret
from tests.gpu_kernels.targets import TARGETS

CUDA = torch.device("cuda", 0)
_A100 = types.SimpleNamespace(
    name="A100", major=8, minor=0, multi_processor_count=108, regs_per_multiprocessor=65536, warp_size=32,
    max_threads_per_multi_processor=2048, max_threads_per_block=1024, total_memory=1 << 35, gcnArchName="",
    L2_cache_size=1 << 25, shared_memory_per_block_optin=166912, shared_memory_per_multiprocessor=167936,
)  # fmt: skip


@contextlib.contextmanager
def _patched(*patches):
    driver = types.SimpleNamespace(get_current_target=lambda: TARGETS["sm_80"], get_current_device=lambda: 0)
    with contextlib.ExitStack() as stack:
        for owner, name, value in [(triton.runtime.driver, "_active", driver), *patches]:
            stack.enter_context(mock.patch.object(owner, name, value))
        # torch 2.16 can write a kernel as code. Here it is read back from the string, which every release has.
        stack.enter_context(
            mock.patch.object(PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: False, create=True)
        )
        stack.enter_context(config.patch(fx_graph_cache=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        for cached in (DeviceProperties.create, _triton.triton_backend, _triton.triton_hash_with_backend):
            stack.callback(cached.cache_clear)
        yield


def pretended_a100():
    return _patched(
        (scheduler, "has_triton", lambda: True),
        (torch.cuda, "get_device_properties", lambda *_: _A100),
        (torch.cuda, "get_device_capability", lambda *_: (8, 0)),
        (torch.cuda, "current_device", lambda: 0),
        (CudaInterface, "get_device_properties", staticmethod(lambda *_: _A100)),
        (CudaInterface.Worker, "get_device_properties", staticmethod(lambda *_: _A100)),
    )


def _on_host(graph):
    """The nodes that compute a size from sizes alone. A detector asks for those on the CPU, whatever its device."""
    sources = {}
    for node in graph.nodes:
        is_tensor = torch.is_tensor(node.meta.get("val"))
        behind = (sources[each] for each in node.all_input_nodes if torch.is_tensor(each.meta.get("val")))
        sources[node] = set().union(*behind) or ({node} if is_tensor else set())
    reads = graph.find_nodes(op="call_function", target=torch.ops.aten._local_scalar_dense.default)
    return set().union(*(sources[n] for n in reads if all(each.op == "call_function" for each in sources[n])))


def _moved_to_cuda(graph, inputs):
    on_host = _on_host(graph.graph)
    for node in list(graph.graph.nodes):
        if "device" in node.kwargs and node not in on_host:
            node.update_kwarg("device", CUDA)
        if node.target is torch.ops.prims.device_put.default:
            node.update_arg(1, CUDA)
        if node.op == "get_attr":  # A constant becomes an input, since there is no GPU to hold it.
            with graph.graph.inserting_after(graph.graph.find_nodes(op="placeholder")[-1]):
                node.replace_all_uses_with(graph.graph.placeholder(f"{node.name}_input"))
            graph.graph.erase_node(node)
            inputs = [*inputs, getattr(graph, node.target)]
    graph.recompile()
    return [
        torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CUDA)
        if torch.is_tensor(value)
        else value
        for value in inputs
    ]


class _Generated(Exception):
    pass


def cuda_wrapper(function, *args, dynamic=False, cuda_graphs=False):
    """The module that Inductor generates for an A100. The function is traced on CPU tensors, and its graph moved."""
    sources = []

    def generate(graph, inputs):
        view_to_reshape(graph)  # As Inductor does, since layouts may change.
        with torch._guards.detect_fake_mode(inputs):
            inputs = _moved_to_cuda(graph, inputs)
        fake_mode = fake_tensor_prop(graph, inputs)
        graph.graph.output_node().meta["original_output_strides"] = []  # As the outermost graph has.
        with pretended_a100(), V.set_fake_mode(fake_mode), V.set_debug_handler(DebugContext()):
            post_grad_passes(graph, is_inference=True)
            lowered = GraphLowering(graph, example_inputs=inputs, shape_env=fake_mode.shape_env, is_inference=True)
            with V.set_graph_handler(lowered), V.set_extern_kernel_nodes([]):
                lowered.run(*inputs)
                sources.append(lowered.codegen()[0].value)
        raise _Generated

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=generate, decompositions=select_decomp_table())
    try:
        with torch.no_grad(), config.patch({"triton.cudagraphs": cuda_graphs}):
            torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    except torch._dynamo.exc.BackendCompilerFailed as failure:
        if not isinstance(failure.inner_exception, _Generated):
            raise
    (source,) = sources
    return source


def body_of(source):
    """What the wrapper does on each call, without its comments."""
    body = source[re.search(r"(?m)^\s*def (partition_0|call)\(", source).start() : source.index("def get_args")]
    return re.sub(r"(?m)\s*#.*$", "", body)


def captured(source):
    """The code of each partition that a CUDA graph would record, and the names of the arguments that it is given."""
    codes = re.findall(r"(?m)^def partition_\d+\(args\):\n((?: .*\n|\n)*)", source)
    arguments = re.findall(r"partition\d+_args = \[(.*)\]", source)
    return [(re.sub(r"(?m)\s*#.*$", "", code), names.split(", ")) for code, names in zip(codes, arguments, strict=True)]


def waits_in(source, code=None):
    """The lines of the wrapper, or of some code from it, at which the host waits for the GPU."""
    on_host = set(re.findall(r"(buf\d+) = empty_strided_cpu", source))
    for name, origin in re.findall(r"(buf\d+) = (?:reinterpret_tensor\()?(buf\d+)\b", source):
        on_host |= {name} if origin in on_host else set()
    waits = []
    for line in (code or body_of(source)).splitlines():
        read, copy = re.search(r"= .*?(\w+\d)\b.*\.item\(\)", line), re.search(r"(buf\d+)\.copy_\(", line)
        searches = re.search(r"(aten\.(nonzero|index|masked_select)|\.\w*nms\w*)\.\w+\(|synchronize", line)
        if searches or (read and read[1] not in on_host) or (copy and copy[1] in on_host):
            waits.append(line.strip())
    return waits


def kernels_called(source):
    return re.findall(r"\b(detops_\w+?)_\d+\.run\(", body_of(source))


def _load(name, source):
    key, path = PyCodeCache.write(f"{source}\n# {uuid.uuid4()}")  # A module of its own, whatever is patched.
    return getattr(PyCodeCache.load_by_key_path(key, path), name)


@contextlib.contextmanager
def recording_driver():
    """A driver that loads nothing. Yields a list that gets the grid and the arguments of each launch."""
    received = []
    with pretended_a100(), mock.patch.object(triton_helpers, "set_driver_to_gpu"):
        driver = triton.runtime.driver.active
        driver.launcher_cls = lambda *_: lambda *args: received.extend(args)
        driver.get_current_stream = lambda _: 0
        driver.utils = types.SimpleNamespace(
            load_binary=lambda *_: (None, 1, 0, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": 48 * 1024},
        )
        yield received


def build_and_launch(source):
    """Takes each of our kernels in a CUDA wrapper through Inductor's own build and launcher, up to the driver.

    Yields the compiled kernel, the wrapper's arguments as text, and the grid and arguments that the driver then got.
    """
    definitions = re.findall(r"(?s)(detops_\w+) = async_compile\.triton\('(\w+)', '''(.*?)''', device_str", source)
    for variable, name, text in definitions:
        call = ast.parse(re.search(rf"{variable}\.run\(.*", body_of(source))[0], mode="eval").body
        written = [ast.unparse(argument) for argument in call.args]
        with recording_driver() as received:
            tuner = _load(name, text)
            tuner.precompile(warm_cache_only=True)
            (result,) = tuner.compile_results
            result.make_launcher()(*written, stream=0)
        yield result.kernel, written, received[:3], received[-len(tuner.fn.arg_names) :]


class _InterpretedKernel:
    """A kernel as a wrapper spells it: the copy of its source, with the constants that Inductor chose."""

    def __init__(self, name, source):
        def capture(triton_meta, **_):
            return lambda function: (function, triton_meta["constants"])

        with mock.patch.object(triton_heuristics, "user_autotune", capture):
            self.function, self.constants = _load(name, source)

    def run(self, *args, stream):
        *values, programs, _, _ = args
        names = [parameter.name for parameter in self.function.params if not parameter.is_constexpr]
        interpret(self.function, programs, {**dict(zip(names, values, strict=True)), **self.constants}, writes=names)


def triton_on_cpu():
    """Within it, ``torch.compile`` lowers CPU tensors as it would a GPU's, and its wrapper calls the interpreter."""
    keep_options = (triton_helpers, "try_filter_backend_options_for_target", lambda target, options, names: options)
    return _patched(
        (lowerings, "choose", lambda op, device, settings: Choice("Triton" if op.triton else "decomposition")),
        (AsyncCompile, "triton", lambda self, name, source, device_str: _InterpretedKernel(name, source)),
        (torch._dynamo.device_interface.CpuInterface, "raise_if_triton_unavailable", lambda *_: None),
        # Inductor passes a CPU input of no dimensions by value, and a GPU's, such as a threshold, as a pointer.
        (GraphLowering, "is_unspec_arg", lambda self, name: False),
        *([keep_options] if hasattr(*keep_options[:2]) else []),
    )
