"""Refused arguments reach torchvision's kernel, for its own message, only where it refuses them too.

A kernel that accepts them computes on them, and may read outside its tensors.
"""

import pytest
import torch

import inductor_detops
from inductor_detops.ops import eager
from inductor_detops.ops.definition import DEFINITIONS
from tests.samples import OPS, OPS_BY_NAME

FORWARD = [entry for entry in OPS if entry.name.startswith("torchvision::") and "backward" not in entry.name]


def _malformed(value):
    if torch.is_tensor(value):
        yield from (value[0], value[None], value[..., None], value.flatten(), value.flatten()[0])
        yield from (value.to(dtype) for dtype in (torch.int32, torch.int64, torch.bool, torch.complex64))
        for dim, size in enumerate(value.shape):
            yield from (value.narrow(dim, 0, 0), value.narrow(dim, 0, size - 1), torch.cat([value, value], dim))
    elif type(value) is int:
        yield from (-1, 0, value + 1, 2**32)


def _refused(entry):
    good = next(entry.samples())
    for index, value in enumerate(good):
        for wrong in _malformed(value):
            arguments = (*good[:index], wrong, *good[index + 1 :])
            try:
                DEFINITIONS[entry.name].check(*arguments)
            except RuntimeError:
                yield arguments


def _handed_on(entry, arguments):
    calls = []
    with pytest.raises(RuntimeError):
        eager.run(DEFINITIONS[entry.name], lambda *given: calls.append(given), *arguments)
    return bool(calls)


@pytest.mark.parametrize("entry", FORWARD, ids=repr)
def test_the_stock_kernel_refuses_all_that_it_is_handed(entry):
    handed, accepted = [arguments for arguments in _refused(entry) if _handed_on(entry, arguments)], []
    with inductor_detops.enable():
        inductor_detops.disable()
        for arguments in handed:
            try:
                entry.op(*arguments)
            except (RuntimeError, IndexError):
                continue
            accepted.append([(*value.shape, value.dtype) if torch.is_tensor(value) else value for value in arguments])
    assert handed
    assert not accepted


@pytest.mark.parametrize("index", range(5))
def test_deform_conv2d_is_not_handed_tensors_on_two_devices(index):
    """Its CUDA kernel looks at the device of the input alone."""
    entry = OPS_BY_NAME["torchvision::deform_conv2d"]
    arguments = list(next(entry.samples()))
    arguments[index] = arguments[index].to("meta")
    assert not _handed_on(entry, arguments)


@pytest.mark.parametrize("name", ["torchvision::ps_roi_align", "torchvision::ps_roi_pool"])
@pytest.mark.parametrize("side", [0, 2**32])
def test_no_kernel_is_handed_bins_that_it_would_divide_by_as_zero(name, side):
    entry = OPS_BY_NAME[name]
    arguments = list(next(entry.samples()))
    arguments[3:5] = side, side
    assert not _handed_on(entry, arguments)
