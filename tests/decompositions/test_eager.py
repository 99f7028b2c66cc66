"""Each decomposition, called as a Python function, against the table's references."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_detops.decompositions.paste_masks import paste_masks, paste_masks_backward
from tests.samples import DTYPES, OPS, OPS_BY_NAME, assert_matches
from tests.samples.implementations import DECOMPOSITIONS

every_op = pytest.mark.parametrize("entry", OPS, ids=repr)
ROI_OPS = [entry for entry in OPS if "roi" in entry.name]


def test_the_table_and_the_decompositions_cover_the_same_ops():
    # The table walks the floating dtypes. The ops on bytes have their samples in tests/ops/test_int8.py.
    assert set(DECOMPOSITIONS) == {*OPS_BY_NAME, "detops::int8_convolution", "detops::int8_roi_align"}


def test_decompositions_and_samples_need_torch_alone():
    script = """
import sys
sys.modules["torchvision"] = None
from tests.samples.implementations import DECOMPOSITIONS
from tests.samples import OPS
for entry in OPS:
    DECOMPOSITIONS[entry.name](*next(entry.samples()))

"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_the_reference(entry, dtype):
    for index, arguments in enumerate(entry.samples(dtype)):
        results = DECOMPOSITIONS[entry.name](*arguments)
        assert_matches(results, entry.reference(*arguments), f"sample {index}")
        assert all(result.is_contiguous() and result._base is None for result in tree_leaves(results))


@every_op
def test_autocast_changes_nothing(entry):
    for arguments in entry.samples():
        with torch.autocast("cpu", torch.bfloat16):
            inside = DECOMPOSITIONS[entry.name](*arguments)
        torch.testing.assert_close(inside, DECOMPOSITIONS[entry.name](*arguments), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("entry", [entry for entry in OPS if entry.differentiable], ids=repr)
@pytest.mark.parametrize("sample", [0, 2])
def test_first_and_second_derivatives(entry, sample):
    arguments = list(entry.samples(torch.float64))[sample]
    function, values = entry.as_function(arguments, DECOMPOSITIONS[entry.name])
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(function, values, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, values, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_paste_masks_backward_is_the_derivative_of_the_reference(dtype):
    entry = OPS_BY_NAME["detops::paste_masks"]
    for masks, boxes, height, width, padding in list(entry.samples(dtype))[:-1]:
        masks = masks.clone().requires_grad_()
        images = entry.reference(masks, boxes, height, width, padding)
        grad = torch.randn(images.shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
        (expected,) = torch.autograd.grad(images, masks, grad)
        assert_matches(paste_masks_backward(grad, boxes, *masks.shape[2:], padding), expected)


@pytest.mark.parametrize("corner", [torch.nan, torch.inf, -torch.inf, -3e38])
def test_paste_masks_gives_zeros_for_a_box_that_is_nowhere(corner):
    boxes = torch.tensor([[1, 1, 5, 5], [corner, 1, corner, 5], [6, 6, 2, 2]])
    images = paste_masks(torch.ones(3, 1, 4, 4), boxes, 8, 8, 1)
    grads = paste_masks_backward(torch.full((3, 1, 8, 8), 1.0), boxes, 4, 4, 1)
    for result in (images, grads):
        assert result[0].sum() > 0
        assert (result[1:] == 0).all()


@pytest.mark.parametrize("entry", ROI_OPS, ids=repr)
@pytest.mark.parametrize("sample", [1, 2])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_only_the_results_that_read_it(entry, sample, value):
    arguments = tree_map_only(torch.Tensor, torch.clone, list(entry.samples())[sample])
    values = tree_leaves(arguments[0])[0]
    values[0, :, values.shape[2] // 2, values.shape[3] // 2] = value
    if entry.name.endswith("_ps_roi_pool_backward"):
        # This reference is a dense product too, so it is asked only where the gradient reaches.
        reached = entry.reference((~values.isfinite()).float(), *arguments[1:]) > 0
        expected = entry.reference(values.nan_to_num(0, 0, 0), *arguments[1:]).masked_fill(reached, value)
    else:
        expected = entry.reference(*arguments)
    for result, wanted in zip(tree_leaves(DECOMPOSITIONS[entry.name](*arguments)), tree_leaves(expected), strict=True):
        clean = wanted.isfinite()
        assert_matches(result[clean], wanted[clean])
        assert result.isfinite().all() == clean.all()


@pytest.mark.parametrize("entry", ROI_OPS, ids=repr)
@pytest.mark.parametrize(
    ("index", "shown"), [(-1, "-1"), (2, "2"), (2.5, "2.5"), (torch.nan, "nan"), (1e20, r"1e\+20")]
)
def test_a_bad_batch_index_is_named(entry, index, shown):
    first, rois, *rest = next(entry.samples())
    rois[3, 0] = index
    message = rf"rois\[3\] has batch index {shown}, but the input holds 2 images \(valid: 0 to 1\)"
    with pytest.raises(RuntimeError, match=message):
        DECOMPOSITIONS[entry.name](first, rois, *rest)


@pytest.mark.parametrize("entry", ROI_OPS, ids=repr)
def test_a_batch_index_is_truncated(entry):
    first, rois, *rest = next(entry.samples())
    rois[:2, 0] = torch.tensor([0, 1])
    expected = entry.reference(first, rois, *rest)
    rois[:2, 0] = torch.tensor([-0.9, 1.9])
    assert_matches(DECOMPOSITIONS[entry.name](first, rois, *rest), expected)


@pytest.mark.parametrize("sampling_ratio", [2, -1])
@pytest.mark.parametrize(
    ("shape", "bins"), [((1, 0, 4, 4), (2, 2)), ((1, 4, 0, 4), (2, 2)), ((1, 4, 4, 0), (2, 2)), ((1, 4, 4, 4), (0, 2))]
)
def test_no_channels_no_pixels_or_no_bins(shape, bins, sampling_ratio):
    rois = torch.tensor([[0.0, 0, 0, 3, 3]])
    calls = {"roi_align": (sampling_ratio, True), "roi_pool": (), "ps_roi_align": (sampling_ratio,), "ps_roi_pool": ()}
    for name, options in calls.items():
        by_position = name.startswith("ps_")
        if by_position and 0 in bins:
            continue  # the op's checks refuse this
        results = DECOMPOSITIONS[f"torchvision::{name}"](torch.ones(shape), rois, 1.0, *bins, *options)
        output, *indices = tree_leaves(results)
        assert torch.equal(output, torch.zeros(1, shape[1] // 4 if by_position else shape[1], *bins))
        rest = (*options, *shape) if by_position else (*shape, *options)
        grad = DECOMPOSITIONS[f"torchvision::_{name}_backward"](output + 1, rois, *indices, 1.0, *bins, *rest)
        assert torch.equal(grad, torch.zeros(shape))
