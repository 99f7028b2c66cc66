"""Rows for torchvision's four RoI ops and their backward ops."""

from functools import partial
from typing import NamedTuple

import torch

from inductor_detops.decompositions.roi_pool import roi_pool as _decomposed_roi_pool

from .draw import geometry_dtypes, laid_out, other_dtype
from .table import OpInfo, torchvision_op, upcast, wrong_dtype, wrong_shape


class Scene(NamedTuple):
    features: torch.Tensor
    rois: torch.Tensor
    grad: torch.Tensor
    scale: float
    bins: tuple[int, int]
    sampling_ratio: int
    aligned: bool


def scenes(draw, dtype, by_position=False):
    geometry = geometry_dtypes(dtype)
    for batch_size, channels, count, bins, scale, sampling_ratio, aligned, layout, roi_dtype in [
        (2, 3, 7, (2, 4), 0.5, 2, False, "contiguous", next(geometry)),
        (2, draw.integer(33, 39), draw.integer(40, 70), (3, 3), 0.25, 2, True, "channels_last", next(geometry)),
        (3, draw.integer(9, 15), draw.integer(6, 12), (3, 2), 1.0, -1, False, "strided", next(geometry)),
        (2, draw.integer(17, 23), 2, (1, 1), 0.3, 0, True, "offset", next(geometry)),
        (1, 1, draw.integer(150, 200), (7, 7), 1 / 16, 1, False, "channels_last", next(geometry)),
        (1, 64, 1, (2, 3), 2.0, 3, True, "contiguous", next(geometry)),
        (2, 5, draw.integer(20, 30), (4, 2), 0.5, -1, True, "contiguous", other_dtype(dtype)),
        (2, 3, 0, (2, 2), 1.0, 2, False, "contiguous", next(geometry)),
        (0, 3, 0, (2, 2), 1.0, -1, False, "contiguous", next(geometry)),
    ]:
        height, width = (5, 6) if channels == 3 else (draw.integer(7, 14), draw.integer(9, 19))
        features = draw.normal(batch_size, channels * (bins[0] * bins[1] if by_position else 1), height, width)
        yield Scene(
            laid_out(features, dtype, layout),
            laid_out(draw.rois(count, batch_size, height / scale, width / scale), roi_dtype, layout),
            laid_out(draw.normal(count, channels, *bins), dtype, layout),
            scale,
            bins,
            sampling_ratio,
            aligned,
        )


def _mapping(grad):
    return torch.arange(grad.shape[1:].numel(), dtype=torch.int32).view(grad.shape[1:]).repeat(len(grad), 1, 1, 1)


def _argmax(s):
    # Not torchvision's, so that samples can be drawn without it.
    return _decomposed_roi_pool(s.features, s.rois, s.scale, *s.bins)[1]


_ARGUMENTS = {
    "roi_align": lambda s: (s.features, s.rois, s.scale, *s.bins, s.sampling_ratio, s.aligned),
    "_roi_align_backward": lambda s: (s.grad, s.rois, s.scale, *s.bins, *s.features.shape, s.sampling_ratio, s.aligned),
    "roi_pool": lambda s: (s.features, s.rois, s.scale, *s.bins),
    "_roi_pool_backward": lambda s: (s.grad, s.rois, _argmax(s), s.scale, *s.bins, *s.features.shape),
    "ps_roi_align": lambda s: (s.features, s.rois, s.scale, *s.bins, s.sampling_ratio),
    "_ps_roi_align_backward": lambda s: (
        (s.grad, s.rois, _mapping(s.grad), s.scale, *s.bins, s.sampling_ratio, *s.features.shape)
    ),
    "ps_roi_pool": lambda s: (s.features, s.rois, s.scale, *s.bins),
    "_ps_roi_pool_backward": lambda s: (s.grad, s.rois, _mapping(s.grad), s.scale, *s.bins, *s.features.shape),
}


def _samples(name, draw, dtype):
    return map(_ARGUMENTS[name], scenes(draw, dtype, by_position="ps_" in name))


def finite_rows(rois):
    return rois[:, 1:].isfinite().all(1)


def forward(name, features, rois, *options):
    # torchvision's kernels must not see a corner that is not finite: they may read out of bounds or never return.
    finite = finite_rows(rois)
    harmless = torch.cat([rois[:, :1], torch.where(finite[:, None], rois[:, 1:], 0)], 1)
    if name == "roi_align" and options[-2] <= 0 and options[-1]:
        # An inverted side takes no adaptive samples, as an empty one does, but torchvision raises if there is just one.
        harmless = torch.cat([harmless[:, :3], harmless[:, 3:].maximum(harmless[:, 1:3])], 1)
    results = torchvision_op(name)(*upcast(features, harmless), *options)
    output, indices = (results, None) if name == "roi_align" else results
    finite = finite[:, None, None, None]
    output = torch.where(finite, output, torch.nan).to(features.dtype)
    if name == "roi_pool":
        indices = torch.where(finite, indices, -1)
    return output if indices is None else (output, indices)


def backward(name, grad, rois, *options):
    finite = finite_rows(rois)
    options = [option[finite] if isinstance(option, torch.Tensor) else option for option in options]
    return torchvision_op(name)(*upcast(grad[finite], rois[finite]), *options).to(grad.dtype)


def _ps_roi_pool_backward(grad, rois, _mapping, scale, bins_y, bins_x, batch_size, channels, height, width):
    """The transpose of torchvision's forward, whose weights are its results on maps that hold a single one."""
    dtype, finite = grad.dtype, finite_rows(rois)
    grad, rois = upcast(grad[finite], rois[finite])
    impulses = torch.eye(height * width, dtype=grad.dtype).repeat_interleave(bins_y * bins_x, 0)
    in_first_image = torch.cat([torch.zeros_like(rois[:, :1]), rois[:, 1:]], 1)
    weights, _ = torchvision_op("ps_roi_pool")(
        impulses.view(1, -1, height, width), in_first_image, scale, bins_y, bins_x
    )
    by_roi = torch.einsum("kcpq,kipq->kcpqi", grad, weights).reshape(len(rois), channels, height, width)
    return grad.new_zeros(batch_size, channels, height, width).index_add(0, rois[:, 0].long(), by_roi).to(dtype)


def roi_faults(rois):
    yield wrong_shape(1, "rois", rois[:, 1:], "K,5")
    yield wrong_shape(1, "rois", rois[0], "K,5")
    yield wrong_dtype(1, "rois", rois.long())


def _forward_faults(name, features, rois, *_):
    yield from roi_faults(rois)
    yield wrong_shape(0, "input", features[0], "N,C,H,W")
    yield wrong_dtype(0, "input", features.long())
    yield {3: -1}, "pooled_height is -1, but must be at least"
    yield {2: torch.nan}, "a spatial scale is nan, but must be finite"
    if name.startswith("ps_"):
        yield {0: features[:, 1:]}, "input has 23 channels, but a multiple of 2×4 bins was expected"


def _backward_faults(name, grad, rois, indices, *_):
    yield from roi_faults(rois)
    yield wrong_shape(0, "grad", grad[1:], "7,3,2,4")
    yield wrong_shape(0, "grad", grad[..., 1:], "7,3,2,4")
    yield wrong_dtype(0, "grad", grad.long())
    yield {2 if name == "_roi_align_backward" else 3: torch.inf}, "a spatial scale is inf, but must be finite"
    if name != "_roi_align_backward":
        argument = "argmax" if name == "_roi_pool_backward" else "channel_mapping"
        yield wrong_shape(2, argument, indices[1:], "7,3,2,4")
        yield wrong_dtype(2, argument, indices.float(), torch.int32)


def _row(name):
    reference, faults = (backward, _backward_faults) if name.endswith("backward") else (forward, _forward_faults)
    reference = _ps_roi_pool_backward if name == "_ps_roi_pool_backward" else partial(reference, name)
    return OpInfo(f"torchvision::{name}", partial(_samples, name), reference, partial(faults, name), (0,))


OPS = tuple(map(_row, _ARGUMENTS))
