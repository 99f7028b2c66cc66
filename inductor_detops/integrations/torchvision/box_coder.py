"""Box decoding in fp32, with no branch on the number of boxes.

torchvision casts anchors down to the dtype of the network's output, and bfloat16 has steps of 4 px above 512.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.precision import widen
from .library import DETECTION, stand_in


@stand_in(f"{DETECTION}._utils:BoxCoder.decode", "4bd606b22161", keeps=("self.decode_single",))
def decode(self: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    references = torch.cat(list(boxes))
    if rel_codes.dim() != 2:
        rel_codes = rel_codes.reshape(references.shape[0], -1)
    decoded = self.decode_single(rel_codes, references)
    return decoded.reshape(references.shape[0], decoded.shape[1] // 4, 4)


@stand_in(f"{DETECTION}._utils:BoxCoder.decode_single")
@stand_in(f"{DETECTION}._utils:BoxCoder.encode_single")
@stand_in(f"{DETECTION}._utils:BoxLinearCoder.decode")
@stand_in(f"{DETECTION}._utils:BoxLinearCoder.encode")
def in_fp32(original: Callable[..., Tensor], self: Any, first: Tensor, second: Tensor) -> Tensor:
    return original(self, widen(first), widen(second))
