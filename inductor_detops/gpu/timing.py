"""How long a call occupies a GPU. This module imports torch alone."""

import statistics
from collections.abc import Callable

import torch


def device_milliseconds(call: Callable[[], object], device: torch.device, repeats: int = 9) -> float:
    """The median time from the call's first kernel to its last, waits for the host included.

    The call is queued behind a matrix product. That hides what Python spends on launching, as a compiled graph mostly
    does, but not the time for which the GPU idles while the host reads a result.
    """
    module, filler, times = torch.get_device_module(device), torch.zeros(3072, 3072, device=device), []
    with module.device(device):
        call()
        for _ in range(repeats):
            start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
            torch.mm(filler, filler)
            start.record()
            call()
            end.record()
            module.synchronize()
            times.append(start.elapsed_time(end))
    return statistics.median(times)
