"""Where the bins of a RoI fall on a feature map. The two axes are independent, so each function handles one.

The arithmetic follows the reference operation by operation: a rounding decides how many samples a bin takes and
whether a sample is on the map.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .tracing import assert_all, is_traced


class Rois(NamedTuple):
    """A checked list of K RoIs, in pixels of the image."""

    image: Tensor  # [K] int64, always a valid index
    finite: Tensor  # [K] bool
    y: Tensor  # [K, 2], start and end; zeros unless finite
    x: Tensor

    def nan_unless_finite(self, output: Tensor) -> Tensor:
        return torch.where(self.finite[:, None, None, None], output, torch.nan)


class Taps(NamedTuple):
    """Each bin as a weighted sum of T pixels along one axis. A tap that is not in use has weight 0 and pixel 0."""

    pixel: Tensor  # [K, bins, T] int64
    weight: Tensor  # [K, bins, T], never negative

    def only(self, chosen: Tensor) -> "Taps":
        """These taps for the ``chosen`` RoIs, and none for the others."""
        chosen = chosen[:, None, None]
        return Taps(torch.where(chosen, self.pixel, 0), torch.where(chosen, self.weight, 0))


def read_rois(op: str, rois: Tensor, batch_size: int, dtype: torch.dtype) -> Rois:
    rois = rois.detach().to(dtype)
    image, corners = rois[:, 0], rois[:, 1:]
    valid = (image.trunc() >= 0) & (image < batch_size)
    _require_valid_images(op, image, valid, batch_size)
    finite = corners.isfinite().all(1)
    corners = torch.where(finite[:, None], corners, 0)
    # A compiler may move the check after the loads, so they must be safe without it.
    return Rois(torch.where(valid, image, 0).long(), finite, corners[:, 1::2], corners[:, 0::2])


def _require_valid_images(op: str, image: Tensor, valid: Tensor, batch_size: int) -> None:
    if is_traced(valid):
        assert_all(valid, f"{op}: rois holds a batch index that names no image of the input.")
    elif not valid.all():
        row = int((~valid).nonzero()[0])
        holds = {0: "no images", 1: "1 image (valid: 0)"}.get(
            batch_size, f"{batch_size} images (valid: 0 to {batch_size - 1})"
        )
        raise RuntimeError(f"{op}: rois[{row}] has batch index {float(image[row]):g}, but the input holds {holds}.")


def aligned_bins(span: Tensor, scale: float, bins: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """The start of each RoI on the map and the length of its bins, both [K]."""
    start, end = (span * scale - (0.5 if aligned else 0.0)).unbind(1)
    side = end - start if aligned else (end - start).clamp(min=1)
    return start, divide(side, bins)


def bilinear_taps(start: Tensor, length: Tensor, bins: int, size: Any, sampling_ratio: int) -> Taps:
    """The mean of evenly spaced, linearly interpolated samples in each bin. A sample off the map counts as zero.

    With a fixed sampling ratio, the map's ``size`` may be a tensor [K,1,1].
    """
    length = length[:, None, None]
    bin_start = start[:, None, None] + _arange(bins, start)[:, None] * length
    if sampling_ratio > 0:
        count = length.new_full((), sampling_ratio)
        sample = _arange(sampling_ratio, start)
    else:
        # Adaptive samples are over half a pixel apart, so however long the bin is, only this many can touch the map.
        count = length.ceil()
        first = ((-1 - bin_start) / (length / count) - 0.5).floor().clamp(min=0)
        sample = first + _arange(2 * size + 6, start)
    position = bin_start + (sample + 0.5) * length / count
    used = (sample < count) & (position >= -1) & (position <= size)

    position = torch.where(used, position, 0).clamp(max=size - 1).clamp(min=0)
    low = position.floor()
    share = torch.where(used, 1 / count, 0)
    index = torch.cat([low, position.ceil()], 2).long()
    return Taps(index, torch.cat([(1 - (position - low)) * share, (position - low) * share], 2))


def whole_pixel_bins(span: Tensor, scale: float, bins: int, limit: int, end_inclusive: bool) -> tuple[Tensor, Tensor]:
    """The first pixel of each bin and the one after its last, both [K, bins] int64 and clipped to [0, limit]."""
    span = (span * scale).clamp(-(2.0**60), 2.0**60)
    whole = span.trunc()
    start, end = (whole + (2 * (span - whole)).trunc()).long().unbind(1)  # torch.round would round halves to even
    side = (end - start + int(end_inclusive)).clamp(min=1)
    length = divide(side.to(span.dtype), bins)[:, None]
    first = (_arange(bins, span) * length).floor().long() + start[:, None]
    stop = ((_arange(bins, span) + 1) * length).ceil().long() + start[:, None]
    return first.clamp(max=limit).clamp(min=0), stop.clamp(max=limit).clamp(min=0)


def divide(tensor: Tensor, divisor: int) -> Tensor:
    """A correctly rounded quotient: given a Python number, CUDA multiplies by its reciprocal."""
    return tensor / tensor.new_full((), divisor)


def _arange(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, device=like.device).to(like.dtype)
