"""Once our convolution has run, freed memory stays mapped. Each case has a process of its own, for a new heap."""

import os
import platform

import pytest

from tests.compiling import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc")]

# One block stands for a model's activations, since whether those lie at the top of the heap is chance.
_REUSE_A_BLOCK = """
    import resource, torch, inductor_detops
    from tests.compiling import run_and_list_kernels

    layer = inductor_detops.compile(torch.nn.Conv2d(16, 16, 1).requires_grad_(False))
    above_a_gap = [bytearray(100_000) for _ in range(1000)][-1]
    assert run_and_list_kernels(layer, torch.rand(1, 16, 32, 32))[1] == ["convolution"]
    in_the_gaps = [bytearray(100_000) for _ in range(2000)]
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(30 << 20)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def _faults_on_reuse(**variables):
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD"))}
    return int(run_python(_REUSE_A_BLOCK, env=plain | variables).split()[-1])


def test_freed_memory_is_not_faulted_in_again():
    assert _faults_on_reuse() < 10


def test_a_threshold_of_the_users_own_keeps_its_effect():
    assert _faults_on_reuse(MALLOC_TRIM_THRESHOLD_="131072") >= 10
