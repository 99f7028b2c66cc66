"""The sampler of positive and negative examples, with no size that depends on data.

torchvision lists the candidates and takes the head of a random permutation. Taking the candidates with the highest
random keys draws from the same distribution: every subset of the wanted size is equally likely.
"""

from typing import Any

import torch
from torch import Tensor

from ..._compat.dynamo import guard_scalar
from ..._compat.shapes import smaller
from .library import DETECTION, stand_in


def _draw(eligible: Tensor, most: int, wanted: Tensor | int) -> Tensor:
    """A mask of ``wanted`` eligible places, or of all if there are fewer. ``wanted`` is at most ``most``."""
    keys = torch.where(eligible, torch.rand(eligible.shape, dtype=torch.float32, device=eligible.device), -1)
    best, places = keys.topk(smaller(most, eligible.shape[0]))
    taken = (best >= 0) & (torch.arange(best.shape[0], device=best.device) < wanted)
    return torch.zeros_like(eligible, dtype=torch.uint8).scatter(0, places, taken.to(torch.uint8))


@stand_in(f"{DETECTION}._utils:BalancedPositiveNegativeSampler.__call__", "3bb1140fdece")
def sample(self: Any, matched_idxs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    # Under dynamic=True the fraction is a symbol, which Inductor does not define for a size that is computed from it.
    total = self.batch_size_per_image
    most_positive = int(total * guard_scalar(self.positive_fraction))
    positives = [_draw(labels >= 1, most_positive, most_positive) for labels in matched_idxs]
    negatives = [
        _draw(labels == 0, total, total - taken.sum()) for labels, taken in zip(matched_idxs, positives, strict=True)
    ]
    return positives, negatives
