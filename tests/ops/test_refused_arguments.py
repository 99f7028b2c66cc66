"""Refused arguments reach torchvision's kernel, for its own message, only where it refuses them too.

A kernel that accepts them computes on them, and may read outside its tensors.
"""

import pytest
import torch

from inductor_detops.ops import eager
from inductor_detops.ops.definition import DEFINITIONS
from tests.compiling import run_python
from tests.samples import OPS, OPS_BY_NAME

FORWARD = [entry for entry in OPS if entry.name.startswith("torchvision::") and "backward" not in entry.name]


def _malformed(value):
    if torch.is_tensor(value):
        yield from (value[0], value[None], value[..., None], value.flatten(), value.flatten()[0])
        yield from (value.to(dtype) for dtype in (torch.int32, torch.int64, torch.bool, torch.complex64))
        for dim, size in enumerate(value.shape):
            yield from (value.narrow(dim, 0, 0), value.narrow(dim, 0, size - 1), torch.cat([value, value], dim))
    elif type(value) is float:
        yield from (torch.nan, torch.inf)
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


def test_the_stock_kernel_refuses_all_that_it_is_handed(tmp_path):
    """In a process of its own, which a kernel may end."""
    handed = {entry.name: [given for given in _refused(entry) if _handed_on(entry, given)] for entry in FORWARD}
    assert all(handed.values())
    torch.save(handed, path := tmp_path / "calls.pt")
    accepted = run_python(f"""
        import contextlib, torch, torchvision
        for name, calls in torch.load({str(path)!r}).items():
            for given in calls:
                with contextlib.suppress(RuntimeError, IndexError):
                    getattr(torch.ops.torchvision, name.partition("::")[2])(*given)
                    print(name, [(*value.shape, value.dtype) if torch.is_tensor(value) else value for value in given])
    """)
    assert not accepted


def test_roi_pool_is_not_handed_rows_of_four():
    entry = OPS_BY_NAME["torchvision::roi_pool"]
    maps, rois, *rest = next(entry.samples())
    assert not _handed_on(entry, (maps, rois[:, 1:], *rest))


@pytest.mark.parametrize(
    ("index", "wrong"),
    [(1, torch.ones(2, 2, 3, 2).long()), (4, torch.ones(3)), (9, 2**31 - 1)],
    ids=["weight", "bias", "dilation"],
)
def test_deform_conv2d_is_not_handed_faults_that_it_would_sample_the_input_with(index, wrong):
    entry = OPS_BY_NAME["torchvision::deform_conv2d"]
    arguments = list(next(entry.samples()))
    arguments[index] = wrong
    assert not _handed_on(entry, arguments)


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
