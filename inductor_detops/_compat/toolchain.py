"""The C++ compiler and the instructions that Inductor builds with."""

import torch
from torch._inductor import config
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.cpu_vec_isa import pick_vec_isa


def configured_compilers() -> list[str]:
    names = config.cpp.cxx
    return [name for name in ([names] if isinstance(names, str) else names) if name]


def find_compiler() -> str | None:
    try:
        return get_cpp_compiler()
    except (RuntimeError, OSError):
        return None


def has_vector_instructions() -> bool:
    return bool(pick_vec_isa())


def onednn_is_faster(dtype: torch.dtype) -> bool:
    """Whether PyTorch's convolution of this half-precision dtype has instructions here that our kernel does not use."""
    if dtype == torch.bfloat16 and torch.cpu._is_avx512_supported() and not torch.cpu._is_amx_tile_supported():
        return False
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)()
