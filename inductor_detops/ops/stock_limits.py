"""Valid arguments on which torchvision's CPU kernels would end the process.

On a GPU we must trust the values as they do, since looking at them would make the host wait.
"""

from typing import Any

import torch

from .._compat.pytree import tree_leaves

# Beyond these, the kernels overflow an int, or ask for a table of gigabytes with an entry for each sample of a RoI.
_FARTHEST_CORNER = 2.0**24
_MOST_SAMPLES = 2.0**26


def objection(given: dict[str, Any]) -> str | None:
    """What speaks against torchvision's kernel for an op's arguments, by name, if anything does."""
    if "offset" in given and given["offset"].is_cpu and given["offset"].isnan().any():
        return "an offset is NaN"
    if "rois" not in given or not given["rois"].is_cpu:
        return None
    images, sides = _sizes_of_maps(given)
    if 0 in sides:
        return "a map is empty"
    if not _are_safe_rois(given, images):
        return "a RoI is not finite, is huge, is inverted or names no image"
    return None


def _sizes_of_maps(given: dict[str, Any]) -> tuple[int, list[int]]:
    """The number of images, and every height and width."""
    if "batch_size" in given:
        return given["batch_size"], tree_leaves([given.get(name) for name in ("height", "width", "heights", "widths")])
    maps = tree_leaves(next(iter(given.values())))
    return maps[0].shape[0], [side for level in maps for side in level.shape[2:]]


def _are_safe_rois(given: dict[str, Any], images: int) -> bool:
    rois = given["rois"].detach()
    index, corners = rois[:, 0].float(), rois[:, 1:]
    scales = rois.new_tensor(given["scales"] if "scales" in given else [given["spatial_scale"]])
    on_map = corners * scales.abs().max()  # In the RoIs' dtype, since the kernel overflows fp16 too.
    sides = (on_map[:, 2:] - on_map[:, :2]).abs().float()
    safe = (index >= 0) & (index < (images or -1))
    safe &= (on_map.float().abs() < _FARTHEST_CORNER).all(1) & sides.isfinite().all(1)
    if (ratio := given.get("sampling_ratio")) is None:
        return bool(safe.all())
    bins = given["grad"].shape[2:] if "grad" in given else (given["pooled_height"], given["pooled_width"])
    if ratio > 0:
        return ratio**2 * bins[0] * bins[1] <= _MOST_SAMPLES and bool(safe.all())
    safe &= (sides[:, 1] + bins[0]) * (sides[:, 0] + bins[1]) <= _MOST_SAMPLES
    if given.get("aligned"):
        # Such a RoI takes a negative number of samples, which torchvision tries to allocate.
        safe &= torch.eq(*(corners[:, 2:] < corners[:, :2]).unbind(1))
    return bool(safe.all())
