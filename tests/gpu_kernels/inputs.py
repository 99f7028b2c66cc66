"""What the tests with and without a GPU share. This module imports torch and triton alone."""

import contextlib

import torch
from torch.utils._pytree import tree_map_only

from inductor_detops.ops.definition import DEFINITIONS
from tests.samples import OPS
from tests.samples.implementations import implementations

KERNELS = implementations("triton")
ENTRIES = [entry for entry in OPS if entry.name in KERNELS]
ORDERED = [entry for entry in ENTRIES if "backward" in entry.name and DEFINITIONS[entry.name].triton_is_deterministic]


@contextlib.contextmanager
def deterministic(wanted=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def map_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def moved(tree, device):
    """Copies with the same strides, offsets and gaps, which ``Tensor.to`` would not keep."""

    def move(tensor):
        memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device)
        copy = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return copy.detach().requires_grad_(tensor.requires_grad)

    return map_tensors(move, tree)


def channels_last(tree):
    return map_tensors(lambda t: t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t, tree)


def chain(count):
    """Boxes that overlap their neighbours alone, best first: at IoU 0.4 each decision hangs on the one before."""
    steps = torch.arange(count, dtype=torch.float32)
    return steps[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 3, 1]), -steps
