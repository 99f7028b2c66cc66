"""Rows for roi_align_rotated and its backward op: the upright pyramid's, turned. The reference is ``grid_sample``."""

import math
import re

import torch

from . import multiscale_roi_align as upright
from .draw import laid_out
from .table import OpInfo, upcast


def _turned(make_samples):
    def samples(draw, dtype):
        for first, rois, *rest in make_samples(draw, dtype):
            image, low, high = rois.double().split([1, 2, 2], 1)
            degrees = draw.uniform(len(rois), 1) * 900 - 450
            degrees[3:5] = torch.tensor([[0], [-90]])[: len(degrees[3:5])]
            turned = torch.cat([image, (low + high) / 2, high - low, degrees], 1)
            yield first, laid_out(turned, rois.dtype, "contiguous" if rois.is_contiguous() else "strided"), *rest

    return samples


def _pool(maps, roi, bins, sampling_ratio, aligned):
    """``roi`` is on the map's scale, in the precision that decides how many samples it takes."""
    sides = roi[[3, 2]] if aligned else roi[[3, 2]].clamp(min=1)
    counts = [
        sampling_ratio if sampling_ratio > 0 else math.ceil(side / n) for side, n in zip(sides, bins, strict=True)
    ]
    if min(counts) <= 0:
        return maps.new_zeros(len(maps), *bins)
    v, u = (
        ((torch.arange(n * count, dtype=torch.float64) + 0.5) / (n * count) - 0.5) * float(side)
        for side, n, count in zip(sides, bins, counts, strict=True)
    )
    x, y, _, _, degrees = map(float, roi)
    turn = complex(math.cos(math.radians(degrees)), -math.sin(math.radians(degrees)))
    points = torch.view_as_real((u + 1j * v[:, None]) * turn + complex(x, y)) - 0.5 * aligned
    size = torch.tensor(maps.shape[:0:-1])
    read = torch.nn.functional.grid_sample(maps[None], ((2 * points + 1) / size - 1)[None], "bilinear", "border", False)
    on_map = ((points >= -1) & (points <= size)).all(2)
    return torch.nn.functional.avg_pool2d(torch.where(on_map, read[0], 0), counts)


def _reference(features, rois, levels, scales, bins_y, bins_x, *options):
    wide, rois = [maps.double() for maps in features], upcast(rois.detach(), features[0])[0]
    output = wide[0].new_zeros(len(rois), wide[0].shape[1], bins_y, bins_x)
    for row, (roi, level) in enumerate(zip(rois, map(int, levels), strict=True)):
        if not roi.isfinite().all():
            output[row] = torch.nan
        elif level in range(len(wide)):
            scaled = torch.cat([roi[1:5] * scales[level], roi[5:]])
            output[row] = _pool(wide[level][int(roi[0])], scaled, (bins_y, bins_x), *options)
    return output.to(features[0].dtype)


def _backward_reference(grad, rois, levels, scales, images, heights, widths, *options):
    sizes, (wide, rois) = zip(heights, widths, strict=True), upcast(grad, rois)
    zeros = tuple(wide.new_zeros(images, grad.shape[1], *size) for size in sizes)
    with torch.inference_mode(False):
        _, pullback = torch.func.vjp(
            lambda *maps: _reference(maps, rois, levels, scales, *grad.shape[2:], *options), *zeros
        )
        return [level.to(grad.dtype) for level in pullback(wide)]


def _with_six_columns(make_faults):
    def faults(*args):
        for changes, message in make_faults(*args):
            yield changes, message.replace(re.escape("[K,5]"), re.escape("[K,6]"))

    return faults


_FORWARD, _BACKWARD = upright.OPS
OPS = tuple(
    OpInfo(name, _turned(row.make_samples), reference, _with_six_columns(row.make_faults), (0,))
    for name, row, reference in (
        ("detops::roi_align_rotated", _FORWARD, _reference),
        ("detops::roi_align_rotated_backward", _BACKWARD, _backward_reference),
    )
)
