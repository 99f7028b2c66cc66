"""The benchmarks' measure of memory, skipping the test where it cannot be taken."""

import pytest

from benchmarks import memory
from benchmarks.memory import resident_bytes

__all__ = ["resident_bytes", "with_peak_memory"]


def with_peak_memory(function):
    if not memory.can_measure():
        pytest.skip("needs Linux and glibc")
    return memory.with_peak_memory(function)
