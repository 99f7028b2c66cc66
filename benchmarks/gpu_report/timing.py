"""Two clocks for a call on a GPU, and one turn of timing with them."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from .machine import Machine
from .names import ELAPSED, ON_GPU

Call = Callable[[], object]
_SECONDS_A_CLOCK = 0.4


def elapsed_milliseconds(machine: Machine, call: Call) -> float:
    """From the call until the GPU is idle, Python included."""
    machine.module.synchronize()
    start = time.perf_counter()
    call()
    machine.module.synchronize()
    return 1000 * (time.perf_counter() - start)


@functools.cache
def _filler(machine: Machine) -> torch.Tensor:
    side = 8 if machine.is_rehearsal else 3072
    return torch.zeros(side, side, device=machine.device)


def device_milliseconds(machine: Machine, call: Call) -> float:
    """From the call's first kernel to its last, waits for the host included.

    The call is queued behind a matrix product. That hides what Python spends on launching, as a CUDA graph does, but
    not the time for which the GPU idles while the host reads a result.
    """
    start, end = (machine.module.Event(enable_timing=True) for _ in range(2))
    torch.mm(_filler(machine), _filler(machine))
    start.record()
    call()
    end.record()
    machine.module.synchronize()
    return start.elapsed_time(end)


_CLOCKS = {ELAPSED: elapsed_milliseconds, ON_GPU: device_milliseconds}


def take_turn(machine: Machine, calls: Mapping[str, Call], clocks: tuple[str, ...], repeats: int) -> dict[str, float]:
    """The median of each call by each clock. A slow call is repeated less often."""
    medians = {}
    for name, call in calls.items():
        for clock in clocks:
            times: list[float] = []
            while len(times) <= (0 if machine.is_rehearsal else repeats) and sum(times) < 1000 * _SECONDS_A_CLOCK:
                times.append(_CLOCKS[clock](machine, call))
            medians[f"{name}, {clock}"] = statistics.median(times[1:] or times)  # The first call allocates.
    machine.module.empty_cache()  # The other processes need the memory.
    return medians
