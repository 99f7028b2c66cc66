"""The row for the search for heatmaps' peaks."""

import torch

from .draw import geometry_dtypes, laid_out
from .table import OpInfo, upcast


def _samples(draw, dtype):
    geometry = geometry_dtypes(dtype)
    for sizes, keypoints, cells, layout in [
        ([(9, 5), (3, 12)], 3, (6, 6), "contiguous"),
        ([(70, 41), (1, 1), (16, 8), (5, 100)], 17, (14, 14), "channels_last"),
        ([(33, 2)], 1, (5, 9), "strided"),
        ([], 2, (4, 4), "contiguous"),
    ]:
        maps = laid_out(draw.normal(len(sizes), keypoints, *cells), dtype, layout)
        yield maps, torch.tensor(sizes, dtype=next(geometry)).reshape(-1, 2)


def _reference(maps, sizes):
    maps, sizes = upcast(maps, sizes)
    peaks = torch.zeros(*maps.shape[:2], 2, dtype=torch.int64)
    for n, (width, height) in enumerate(sizes.long().tolist()):
        best = torch.nn.functional.interpolate(maps[n, :, None], (height, width), mode="bicubic").flatten(1).argmax(1)
        peaks[n] = torch.stack([best % width, best // width], 1)
    return peaks


def _faults(maps, sizes):
    yield {0: maps[0]}, r"maps.*\[3,6,6\]"
    yield {1: sizes[:1]}, r"sizes.*\[1,2\]"
    yield {1: sizes.long()}, r"sizes.*int64"


OPS = (OpInfo("detops::heatmap_peaks", _samples, _reference, _faults),)
