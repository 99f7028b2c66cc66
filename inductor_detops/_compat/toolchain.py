"""The C++ compiler, the instructions and the cache folder that Inductor builds with."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context

import torch
from torch._inductor import config
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.runtime.cache_dir_utils import cache_dir

# Set while a package is built for a level of x86-64. Whatever asks about "this CPU" must then answer for the level.
stated_level: ContextVar[str | None] = ContextVar("inductor_detops_cpu", default=None)


def configured_compilers() -> list[str]:
    names = config.cpp.cxx
    return [name for name in ([names] if isinstance(names, str) else names) if name]


def find_compiler() -> str | None:
    try:
        return get_cpp_compiler()
    except (RuntimeError, OSError):
        return None


def build_kernel(types: list[str], source: str) -> Callable[..., None]:
    """The function ``kernel`` of the source, which takes a tensor for each pointer. It is to run here."""
    here = copy_context()
    here.run(stated_level.set, None)
    return here.run(CppPythonBindingsCodeCache.load_pybinding, types, source)


def multiplies_bytes() -> bool:
    """Whether this CPU has VNNI, in either width."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_vnni") or features.get("avx_vnni"))


def vector_instructions() -> str | None:
    """The widest set that both the CPU and the C++ compiler have."""
    isa = pick_vec_isa()
    return f"{isa} ({isa.bit_width()} bits)" if isa else None


def onednn_is_faster(dtype: torch.dtype) -> bool:
    """Whether PyTorch's convolution of this half-precision dtype has instructions here that our kernel does not use."""
    if dtype == torch.bfloat16 and torch.cpu._is_avx512_supported() and not torch.cpu._is_amx_tile_supported():
        return False
    return onednn_fuses(dtype)


def onednn_fuses(dtype: torch.dtype) -> bool:
    """Whether oneDNN is there, is switched on, and has a convolution of this dtype."""
    name = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}.get(dtype)
    if name and stated_level.get():  # Not every CPU of a level has one.
        return False
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_on and (name is None or getattr(torch.ops.mkldnn, name)()))
