"""Valid calls that torchvision's CPU kernels would not survive are kept from them, and get the right answer."""

import pytest
import torch

from inductor_detops.ops import eager
from inductor_detops.ops.definition import DEFINITIONS
from tests.samples import OPS_BY_NAME, assert_matches

ALIGNS = ["roi_align", "ps_roi_align", "multiscale_roi_align"]


def _without_the_kernel(name, *arguments):
    """Stands in for the kernel, so that a mistake fails this test and not the whole process."""
    return eager.run(DEFINITIONS[name], lambda *_: pytest.fail("torchvision's kernel was called"), *arguments)


def _align(op, maps, corners, scale=1.0, ratio=-1):
    """The first channel's 2×2 bins, and the maps' gradient from all of them."""
    rois, (images, _, height, width) = maps.new_tensor([[0, *corners]]), maps.shape
    if op == "multiscale_roi_align":
        where, options = (rois, torch.zeros(1, dtype=torch.int64), [scale]), (ratio, False)
        pooled = _without_the_kernel(f"detops::{op}", [maps], *where, 2, 2, *options)
        (grad,) = _without_the_kernel(
            f"detops::{op}_backward", torch.ones_like(pooled), *where, images, [height], [width], *options
        )
    elif op == "roi_align":
        pooled = _without_the_kernel(f"torchvision::{op}", maps, rois, scale, 2, 2, ratio, False)
        grad = _without_the_kernel(
            f"torchvision::_{op}_backward", torch.ones_like(pooled), rois, scale, 2, 2, *maps.shape, ratio, False
        )
    else:
        pooled, mapping = _without_the_kernel(f"torchvision::{op}", maps, rois, scale, 2, 2, ratio)
        grad = _without_the_kernel(
            f"torchvision::_{op}_backward", torch.ones_like(pooled), rois, mapping, scale, 2, 2, ratio, *maps.shape
        )
    assert grad.shape == maps.shape
    return pooled[0, 0].flatten(), grad


@pytest.mark.parametrize("op", ALIGNS)
@pytest.mark.parametrize(("side", "scale"), [(65536, 1.0), (64, 1024.0)])
def test_a_roi_with_more_samples_than_an_int_counts(op, side, scale):
    bins, _ = _align(op, torch.ones(1, 4, 8, 8), (0, 0, side, side), scale)
    on_the_map = 9**2 if op == "ps_roi_align" else 8**2  # Its samples are half a pixel further up and left.
    torch.testing.assert_close(bins * 32768**2, torch.tensor([on_the_map, 0.0, 0, 0]))


@pytest.mark.parametrize("op", ALIGNS)
def test_a_sampling_ratio_with_more_samples_than_an_int_counts(op):
    bins, grad = _align(op, torch.ones(1, 4, 8, 8, dtype=torch.float64), (1, 1, 6, 6), ratio=32768)
    torch.testing.assert_close(bins, bins.new_ones(4))
    assert float(grad.sum()) == pytest.approx(4 if op == "ps_roi_align" else 16)


@pytest.mark.parametrize("op", ALIGNS)
@pytest.mark.parametrize(
    ("shape", "dtype", "corners", "scale"),
    [
        ((0, 8), torch.float32, (0, 0, 6, 6), 1.0),
        ((8, 0), torch.float32, (0, 0, 6, 6), 1.0),
        ((8, 8), torch.float32, (1, 1, 6, 6), 1e30),
        ((8, 8), torch.float16, (-4e4, -4e4, 4e4, 4e4), 1.0),
        ((8, 8), torch.float16, (0, 0, 6e4, 6e4), 2.0),
        ((8, 8), torch.float16, (1, 1, 6, 6), 1e5),
    ],
    ids=str,
)
def test_samples_that_are_on_no_map_count_as_zero(op, shape, dtype, corners, scale):
    bins, grad = _align(op, torch.ones(1, 4, *shape, dtype=dtype), corners, scale, ratio=2)
    assert bins.tolist() == [0] * 4 and not grad.any()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_offset_spoils_its_own_pixel_alone(axis):
    forward, backward = OPS_BY_NAME["torchvision::deform_conv2d"], OPS_BY_NAME["torchvision::_deform_conv2d_backward"]
    grad, *arguments = next(backward.samples())
    expected, of_input = forward.reference(*arguments), backward.reference(grad, *arguments)[0]
    arguments[2][0, axis, 1, 1] = expected[0, 0, 1, 1] = torch.nan  # The first of two groups reads that offset.
    assert_matches(_without_the_kernel(forward.name, *arguments), expected)
    assert_matches(_without_the_kernel(backward.name, grad, *arguments)[0][1], of_input[1])
