"""The precision policy: one table that gives each tensor argument of each op a role. It is the same on every device.

- *Geometry* (boxes, RoIs, offsets, and the scores that rank boxes) is never narrower than fp32.
- *Features* are computed in at least fp32 too, but a kernel may read them as they are, and results take their dtype.
- *Indices* are never cast.

The policy looks at dtypes alone, so a model under autocast and one converted with ``.half()`` are treated alike.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

HALF = (torch.float16, torch.bfloat16)
FLOATING = (*HALF, torch.float32, torch.float64)


@dataclass(frozen=True)
class Policy:
    geometry: tuple[str, ...]
    features: tuple[str, ...] = ()
    indices: tuple[str, ...] = ()
    results: tuple[str | None, ...] = (None,)  # The argument whose dtype each result has; None for an index.
    backward: bool = False

    @property
    def floating(self) -> tuple[str, ...]:
        return self.features + self.geometry

    @property
    def overridable(self) -> bool:
        return bool(self.features) and not self.backward


_POOL = Policy(geometry=("rois",), features=("input",), results=("input", None))
_DEFORM_FEATURES = ("input", "weight", "mask", "bias")


def _pool_backward(*indices: str) -> Policy:
    return Policy(geometry=("rois",), features=("grad",), indices=indices, results=("grad",), backward=True)


POLICIES: dict[str, Policy] = {
    "torchvision::nms": Policy(geometry=("dets", "scores")),
    "detops::batched_nms": Policy(geometry=("boxes", "scores"), indices=("classes",)),
    "detops::nms_padded": Policy(geometry=("boxes", "scores"), indices=("classes",), results=(None, None)),
    "torchvision::roi_align": Policy(geometry=("rois",), features=("input",), results=("input",)),
    "torchvision::roi_pool": _POOL,
    "torchvision::ps_roi_align": _POOL,
    "torchvision::ps_roi_pool": _POOL,
    "detops::multiscale_roi_align": Policy(
        geometry=("rois",), features=("features",), indices=("levels",), results=("features",)
    ),
    "detops::paste_masks": Policy(geometry=("boxes",), features=("masks",), results=("masks",)),
    "detops::heatmap_peaks": Policy(geometry=("sizes",), features=("maps",)),
    "torchvision::deform_conv2d": Policy(geometry=("offset",), features=_DEFORM_FEATURES, results=("input",)),
    "torchvision::_roi_align_backward": _pool_backward(),
    "torchvision::_roi_pool_backward": _pool_backward("argmax"),
    "torchvision::_ps_roi_align_backward": _pool_backward("channel_mapping"),
    "torchvision::_ps_roi_pool_backward": _pool_backward("channel_mapping"),
    "detops::multiscale_roi_align_backward": _pool_backward("levels"),
    "torchvision::_deform_conv2d_backward": Policy(
        geometry=("offset",),
        features=("grad", *_DEFORM_FEATURES),
        results=("input", "weight", "offset", "mask", "bias"),
        backward=True,
    ),
}


def compute_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The dtype that an op with these floating inputs computes in."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor
