"""Peak memory as the operating system sees it, which includes what a C++ kernel allocates for itself."""

import ctypes
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE = 2**20
_CLEAR = Path("/proc/self/clear_refs")


def can_measure() -> bool:
    return platform.libc_ver()[0] == "glibc" and os.access(_CLEAR, os.W_OK)


def with_peak_memory(function: Callable[[], Result]) -> tuple[Result, int]:
    """The result of ``function()``, and by how many bytes the resident set grew at most while it ran."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    # Blocks that malloc keeps would hide new use, and those that it fails to reuse would count twice.
    libc.malloc_trim(0)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE)
    # It would still put large blocks into the holes of its heap, where they stay resident once freed.
    plugs = [libc.malloc(_LARGE) for _ in range(_status_bytes("VmData") // _LARGE)]
    try:
        _CLEAR.write_text("5")
        before = _status_bytes("VmHWM")
        result = function()
        return result, max(_status_bytes("VmHWM") - before, 0)
    finally:
        for plug in plugs:
            libc.free(plug)
        # Setting one of these stops malloc from adapting both. This is where they end up when it does.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def _status_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024
