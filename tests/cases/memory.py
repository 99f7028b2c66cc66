"""Peak memory as the operating system sees it, which includes what a C++ kernel allocates for itself."""

import ctypes
import platform
import re
from pathlib import Path

import pytest

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def with_peak_memory(function):
    """The result of ``function()``, and by how many bytes the resident set grew at most while it ran."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("needs Linux and glibc")
    libc = ctypes.CDLL(None)
    # Blocks that malloc keeps would hide new use, and those that it fails to reuse would count twice.
    libc.malloc_trim(0)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
    try:
        Path("/proc/self/clear_refs").write_text("5")
        before = _high_water_mark()
        result = function()
        return result, _high_water_mark() - before
    finally:
        # Setting one of these stops malloc from adapting both. This is where they end up when it does.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)


def _high_water_mark():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def resident_bytes():
    return int(re.search(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
