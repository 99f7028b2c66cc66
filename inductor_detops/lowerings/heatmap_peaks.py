"""The search for heatmaps' peaks on its C++ kernel."""

from typing import Any

import torch

from .buffers import new_buffer
from .cpp_call import Out, call_cpp


def heatmap_peaks(maps: Any, sizes: Any) -> Any:
    peaks = new_buffer(maps, [*maps.get_size()[:2], 2], dtype=torch.int64)
    call_cpp("heatmap_peaks.h", "heatmap_peaks", maps, sizes, Out(peaks))
    return peaks
