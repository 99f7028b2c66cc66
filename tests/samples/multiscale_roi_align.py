"""Rows for multiscale_roi_align and its backward op."""

import itertools

import torch

from . import roi
from .draw import laid_out
from .table import OpInfo, upcast, wrong_dtype, wrong_shape


def _pyramids(draw, dtype):
    """A scene of the single-level ops, with coarser maps added. Some levels name no map."""
    layouts = itertools.cycle(["contiguous", "channels_last", "strided", "offset"])
    for scene, depth in zip(roi.scenes(draw, dtype), itertools.cycle([2, 4, 3, 1]), strict=False):
        batch_size, channels, height, width = scene.features.shape
        layout = next(layouts)
        features, scales = [scene.features], [scene.scale]
        for step in (2**level for level in range(1, depth)):
            maps = draw.normal(batch_size, channels, -(-height // step), -(-width // step))
            features.append(laid_out(maps, dtype, layout))
            scales.append(scene.scale / step)
        levels = draw.integers(0, depth, len(scene.rois))
        if len(levels) > 7:
            levels[6], levels[7] = -1, depth
        yield scene, features, laid_out(levels, torch.int64, layout), scales


def _samples(draw, dtype):
    for s, features, levels, scales in _pyramids(draw, dtype):
        yield features, s.rois, levels, scales, *s.bins, s.sampling_ratio, s.aligned


def _backward_samples(draw, dtype):
    for s, features, levels, scales in _pyramids(draw, dtype):
        heights, widths = ([maps.shape[axis] for maps in features] for axis in (2, 3))
        yield s.grad, s.rois, levels, scales, len(s.features), heights, widths, s.sampling_ratio, s.aligned


def _reference(features, rois, levels, scales, bins_y, bins_x, sampling_ratio, aligned):
    output = features[0].new_zeros(len(rois), features[0].shape[1], bins_y, bins_x)
    for level, (maps, scale) in enumerate(zip(features, scales, strict=True)):
        here = levels == level
        output[here] = roi.forward("roi_align", maps, rois[here], scale, bins_y, bins_x, sampling_ratio, aligned)
    return torch.where(roi.finite_rows(rois)[:, None, None, None], output, torch.nan)


def _backward_reference(grad, rois, levels, scales, batch_size, heights, widths, sampling_ratio, aligned):
    (wide, rois), (_, channels, *bins) = upcast(grad, rois), grad.shape
    grads = []
    for level, (scale, *size) in enumerate(zip(scales, heights, widths, strict=True)):
        options = (scale, *bins, batch_size, channels, *size, sampling_ratio, aligned)
        here = levels == level
        grads.append(roi.backward("_roi_align_backward", wide[here], rois[here], *options).to(grad.dtype))
    return grads


def _level_faults(rois, levels, scales):
    yield from roi.roi_faults(rois)
    yield wrong_shape(2, "levels", levels[1:], 7)
    yield wrong_dtype(2, "levels", levels.float(), torch.int64)
    yield {3: scales[1:]}, "has 2 entries, but scales has 1"
    yield {3: [scales[0], torch.nan]}, "a spatial scale is nan, but must be finite"


def _faults(features, rois, levels, scales, *_):
    yield from _level_faults(rois, levels, scales)
    fine, coarse = features
    for change, message in [
        wrong_shape(0, "features[1]", coarse[:, 1:], "2,3,H,W"),
        wrong_shape(0, "features[1]", coarse[1:], "2,3,H,W"),
        wrong_dtype(0, "features[1]", coarse.double(), torch.float32),
    ]:
        yield {0: [fine, change[0]]}, message


def _backward_faults(grad, rois, levels, scales, *_):
    yield from _level_faults(rois, levels, scales)
    yield wrong_shape(0, "grad", grad[1:], "7,C,H,W")


OPS = (
    OpInfo("detops::multiscale_roi_align", _samples, _reference, _faults, (0,)),
    OpInfo("detops::multiscale_roi_align_backward", _backward_samples, _backward_reference, _backward_faults, (0,)),
)
