"""Inductor's choice of C++ compiler."""

from torch._inductor import config
from torch._inductor.cpp_builder import get_cpp_compiler


def configured_compilers() -> list[str]:
    names = config.cpp.cxx
    return [name for name in ([names] if isinstance(names, str) else names) if name]


def find_compiler() -> str | None:
    try:
        return get_cpp_compiler()
    except (RuntimeError, OSError):
        return None
