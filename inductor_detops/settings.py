"""Everything that a user can set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal

import torch

from .precision import FLOATING, POLICIES


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Passed to :func:`inductor_detops.enable`. All of it is part of Inductor's cache key.

    Attributes:
        feature_dtypes: Overrides the precision policy of single ops in compiled graphs. With
            ``{"roi_align": torch.bfloat16}`` that op's features are cast to bfloat16 whatever they arrive in. Its
            geometry stays at least fp32, and its result keeps the dtype that the features arrived in.
        fast_convolution: Dense 2-D convolutions on a CPU run on our kernel, which takes in the normalisation, residual
            and ReLU behind them and uses Winograd's algorithm for 3×3 layers. Otherwise they stay with oneDNN.
        gpu_kernels: ``"triton"`` runs our kernels on a GPU and ``"torchvision"`` runs torchvision's. ``"auto"`` tries
            each of ours once for each model of GPU, and keeps those that are right and no slower.
    """

    feature_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict, hash=False)
    fast_convolution: bool = True
    gpu_kernels: Literal["auto", "triton", "torchvision"] = "auto"

    def __post_init__(self) -> None:
        if self.gpu_kernels not in (choices := ("auto", "triton", "torchvision")):
            raise ValueError(f"Settings: gpu_kernels is {self.gpu_kernels!r}, but must be one of {choices}.")
        known = sorted(name.split("::")[1] for name, policy in POLICIES.items() if policy.overridable)
        for name, dtype in self.feature_dtypes.items():
            if name not in known:
                raise ValueError(f"Settings: feature_dtypes names {name!r}, but the ops with features are {known}.")
            if dtype not in FLOATING:
                raise ValueError(f"Settings: feature_dtypes[{name!r}] is {dtype!r}, but must be one of {FLOATING}.")
        object.__setattr__(self, "feature_dtypes", MappingProxyType(dict(sorted(self.feature_dtypes.items()))))
