"""Seeded sizes, tensors and boxes, in the memory layouts that callers pass."""

import itertools
import random

import torch

from inductor_detops.ops.inputs import Scene


class Draw(Scene):
    """The package's scene in fp64, with the awkward sizes and boxes that a detector seldom gives."""

    def __init__(self, seed):
        super().__init__(seed=seed, dtype=torch.float64)
        self._sizes = random.Random(seed)

    def integer(self, low, high):
        return self._sizes.randint(low, high)

    def integers(self, low, high, count):
        return torch.randint(low, max(high, low + 1), (count,), generator=self.generator)

    def boxes(self, count, height, width, overhang=0.0):
        """Boxes of all sizes up to the image's, centred up to ``overhang`` times its size outside it."""
        image = torch.tensor([width, height])
        centre = (self.uniform(count, 2) * (1 + 2 * overhang) - overhang) * image
        half = (self.uniform(count, 2) ** 2 * 0.5 + 0.02) * image
        return torch.cat([centre - half, centre + half], 1)

    def rois(self, count, batch_size, height, width):
        """RoIs on and partly off the image. From six on, one is wholly off, one covers it and one is on the grid."""
        boxes = self.boxes(count, height, width, overhang=0.1)
        if count >= 6:
            boxes[1] = torch.tensor([2.0 * width, -3.0 * height, 2.7 * width, -2.1 * height])
            boxes[3] = torch.tensor([-0.3 * width, -0.2 * height, 1.4 * width, 1.3 * height])
            boxes[5] = torch.tensor([1.0, 3.0, width, height])
        return torch.cat([self.integers(0, batch_size, count)[:, None], boxes], 1)


def laid_out(tensor, dtype, layout):
    """The values of ``tensor`` in ``dtype`` and ``layout``. The gaps of a view hold values that spoil any result."""
    tensor = tensor.to(dtype)
    poison = torch.nan if dtype.is_floating_point else 99
    if layout == "contiguous":
        return tensor.contiguous()
    if layout == "channels_last":
        if tensor.dim() == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor.t().contiguous().t()
    if layout == "offset":
        return tensor.new_full((tensor.numel() + 3,), poison)[3:].view(tensor.shape).copy_(tensor)
    assert layout == "strided", layout
    room = tensor.new_full([*(size + 1 for size in tensor.shape[:-1]), 2 * tensor.shape[-1] + 1], poison)
    return room[(*[slice(1, None)] * (tensor.dim() - 1), slice(1, None, 2))].copy_(tensor)


def geometry_dtypes(dtype):
    """The dtype of the boxes in successive samples: beside half-precision features, every other one is fp32."""
    return itertools.cycle([dtype] if dtype.itemsize > 2 else [dtype, torch.float32])


def other_dtype(dtype):
    """A dtype to mix with ``dtype``, for the one sample of each op whose mix is unusual."""
    return {
        torch.float32: torch.float64,
        torch.float64: torch.float32,
        torch.bfloat16: torch.float16,
        torch.float16: torch.bfloat16,
    }[dtype]
