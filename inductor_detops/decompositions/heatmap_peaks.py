"""The peak of each heatmap after a bicubic resize to its detection's size, one detection at a time."""

import torch
from torch import Tensor

from .._core.precision import compute_dtype
from .tracing import while_loop

_LARGEST_SIDE = 1 << 15
_SHARPNESS = -0.75  # Of PyTorch's cubic kernel.


def _resize_weights(size: Tensor, pixels: Tensor, cells: Tensor) -> Tensor:
    """The [pixels, cells] matrix that resizes one axis to ``size``. Pixels beyond it repeat the last one."""
    at = (pixels.minimum(size - 1) + 0.5) * ((cells[-1] + 1) / size) - 0.5
    taps = at.floor()[:, None] + torch.arange(-1, 3, device=at.device)
    d = (at[:, None] - taps).abs()
    near, far = ((_SHARPNESS + 2) * d - (_SHARPNESS + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * _SHARPNESS
    hits = taps.clamp(min=0).minimum(cells[-1])[:, :, None] == cells
    return (torch.where(d <= 1, near, far)[:, :, None] * hits).sum(1)


def _unfinished(n: Tensor, peaks: Tensor, count: Tensor, *_: Tensor) -> Tensor:
    return n < count


def _step(n: Tensor, peaks: Tensor, count: Tensor, maps: Tensor, sizes: Tensor, *axes: Tensor) -> tuple[Tensor, Tensor]:
    xs, columns, ys, rows = axes
    width, height = sizes.index_select(0, n[None])[0].unbind()
    resized = (
        _resize_weights(height, ys, rows) @ maps.index_select(0, n[None])[0] @ _resize_weights(width, xs, columns).T
    )
    y = resized.amax(2).argmax(1)
    x = resized[torch.arange(y.shape[0], device=y.device), y].argmax(1)
    # A repeated pixel can beat the one that it repeats by a rounding error of the product.
    peak = torch.stack([x.minimum(width.long() - 1), y.minimum(height.long() - 1)], 1)
    return n + 1, peaks.index_copy(0, n[None], peak[None])


def heatmap_peaks(maps: Tensor, sizes: Tensor) -> Tensor:
    dtype = compute_dtype(maps, sizes)
    # One more detection, so that a traced loop has a row to index when there is none.
    maps = torch.nn.functional.pad(maps.to(dtype), (0, 0, 0, 0, 0, 0, 0, 1))
    sizes = torch.nn.functional.pad(
        sizes.to(dtype).nan_to_num(1).clamp(1, _LARGEST_SIDE).floor(), (0, 0, 0, 1), value=1
    )
    width, height = sizes.amax(0).long().tolist()
    torch._check(width >= 1)
    torch._check(height >= 1)
    axes = [torch.arange(n, dtype=dtype, device=maps.device) for n in (width, maps.shape[3], height, maps.shape[2])]
    count = torch.full((), maps.shape[0] - 1, dtype=torch.int64, device=maps.device)
    start = (torch.zeros_like(count), count.new_zeros(*maps.shape[:2], 2))
    with torch.autocast(maps.device.type, enabled=False):
        return while_loop(_unfinished, _step, start, (count, maps, sizes, *axes))[1][:-1].clone()
