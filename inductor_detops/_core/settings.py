"""Everything that a user can set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Literal

import torch
from torch.fx.immutable_collections import immutable_dict

from .precision import FLOATING


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Passed to ``compile`` or ``enable``. All of it is part of Inductor's cache key.

    Attributes:
        feature_dtypes: Overrides the precision policy of single ops in compiled graphs. With
            ``{"roi_align": torch.bfloat16}`` that op's features are cast to bfloat16 whatever they arrive in. Its
            geometry stays at least fp32, and its result keeps the dtype that the features arrived in.
        fast_convolution: 2-D convolutions on a CPU run on our kernel, or on oneDNN's where that is faster, with their
            norms and activations fused. Ours uses Winograd's algorithm for 3×3 layers. Otherwise Inductor has them.
        gpu_kernels: ``"triton"`` runs our kernels on a GPU and ``"torchvision"`` runs torchvision's. ``"auto"`` checks
            the result of each of ours when a graph first needs it, once for each model of GPU, and uses those that are
            right and were not measured to be slower on that architecture.
        guess_branches: Under ``compile``, an ``if`` on a count or on finiteness is compiled for its usual side, and a
            call that takes the other runs in eager. Otherwise the graph breaks there.
        pad_on_gpu: For inference on a GPU, the numbers of proposals and detections stay on the device, and the heads
            run on as many rows as the model allows. Otherwise the host waits for each number.
    """

    feature_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict, hash=False)
    fast_convolution: bool = True
    gpu_kernels: Literal["auto", "triton", "torchvision"] = "auto"
    guess_branches: bool = True
    pad_on_gpu: bool = True

    def __post_init__(self) -> None:
        if self.gpu_kernels not in (choices := ("auto", "triton", "torchvision")):
            raise ValueError(f"Settings: gpu_kernels is {self.gpu_kernels!r}, but must be one of {choices}.")
        for name, dtype in self.feature_dtypes.items():
            ops = resolve_name("inductor_detops.ops.definition:DEFINITIONS").values()  # Loading them defines the ops.
            known = sorted(op.short_name for op in ops if op.policy.features and not op.is_backward)
            if name not in known:
                raise ValueError(f"Settings: feature_dtypes names {name!r}, but the ops with features are {known}.")
            if dtype not in FLOATING:
                raise ValueError(f"Settings: feature_dtypes[{name!r}] is {dtype!r}, but must be one of {FLOATING}.")
        object.__setattr__(self, "feature_dtypes", immutable_dict(sorted(self.feature_dtypes.items())))
