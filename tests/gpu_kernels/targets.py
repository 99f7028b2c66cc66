"""Real compilation of a launch for a GPU that is not there, and what the binary needs."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from inductor_detops.kernels.triton.host import EagerHost
from tests.gpu_kernels.inputs import KERNELS

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class RecordingHost(EagerHost):
    """Lists the launches of an op and runs none."""

    def __init__(self):
        super().__init__("cpu")
        self.launches = []

    def run(self, launch):
        self.launches.append(launch)

    def first_rows(self, rows, count):
        return rows


def launches_of(name, *args):
    host = RecordingHost()
    KERNELS[name](host, *args)
    return host.launches


def source_of(launch, target, wide_integers=False):
    """The kernel specialised as Triton's own launcher would. Inductor passes a size as int64 if it has no bound."""
    kernel, backend = launch.kernel, make_backend(target)
    given = launch.options(target.backend)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = bind(**launch.arguments, **given)
    options, signature, constants, attributes = kernel._pack_args(backend, given, bound, specialization, options)
    if wide_integers:
        signature = {name: "i64" if kind == "i32" else kind for name, kind in signature.items()}
    return ASTSource(kernel, signature, constants, attributes), options


def compile_for(launch, target):
    source, options = source_of(launch, target)
    return triton.compile(source, target=target, options=options.__dict__)


def check_types(launch, wide_integers):
    """Only the front end, which is where a kernel fails on an unusual mix of argument types."""
    target = TARGETS["sm_80"]
    (source, options), backend = source_of(launch, target, wide_integers), make_backend(target)
    context = triton._C.libtriton.ir.context()
    triton._C.libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    return module.verify()


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int


def usage_of(compiled):
    """For one thread."""
    if "hsaco" in compiled.asm:
        text, fields = compiled.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            text, fields = subprocess.check_output(command, text=True), (r"REG:(\d+)", r"STACK:(\d+)")
    return Usage(*(int(re.search(field, text)[1]) for field in fields))
