"""RoIs that cover their map many times over, which the C++ kernel pools in one sweep down the map."""

import pytest
import torch
import torchvision

from tests.cases.memory import with_peak_memory
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples.draw import Draw, laid_out
from tests.threads import on_threads

# In bf16 too, the map is too large to be read RoI by RoI. The channels fill no whole number of vectors.
CHANNELS, HEIGHT, WIDTH = 205, 131, 160


def two_samples(features, rois):
    return torchvision.ops.roi_align(features, rois, (7, 5), 1.0, 2, aligned=True)


def adaptive(features, rois):
    return torchvision.ops.roi_align(features, rois, (7, 5), 1.0, -1)


def crowd(count, images=1):
    draw = Draw(0)
    rois = draw.rois(count, images, HEIGHT, WIDTH)
    rois[::11, 1:] = rois[::11, [3, 4, 1, 2]]  # inverted
    return draw.normal(images, CHANNELS, HEIGHT, WIDTH), rois.float()


@pytest.mark.parametrize(
    ("function", "dtype", "layout"),
    [
        (two_samples, torch.float32, "strided"),
        (two_samples, torch.bfloat16, "contiguous"),
        (two_samples, torch.bfloat16, "channels_last"),
        (adaptive, torch.float32, "contiguous"),
        (adaptive, torch.float32, "channels_last"),
    ],
)
def test_two_crowded_images(lowering, function, dtype, layout):
    features, rois = crowd(600, images=2)
    features = laid_out(features, dtype, layout)
    expected = OPS_BY_NAME["torchvision::roi_align"].reference(
        features, rois, 1.0, 7, 5, *((2, True) if function is two_samples else (-1, False))
    )
    assert_matches(lowering.run(function, features, rois), expected)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_an_output_larger_than_the_cache_on_any_number_of_threads(lowering, layout):
    features, rois = crowd(1200)
    features = laid_out(features, torch.float32, layout)
    results = []
    for threads in (1, 3):
        with on_threads(threads):
            results.append(lowering.run(two_samples, features, rois))
    assert results[0].nbytes > 32 * 2**20
    assert torch.equal(*results)
    assert_matches(results[0], two_samples(features, rois))


def fine_bins(features, rois):
    return torchvision.ops.roi_align(features, rois, 14, 1.0, 2)


def test_tall_rois_do_not_double_the_memory(lowering):
    features, rois = crowd(500)
    features, rois[:, 2], rois[:, 4] = laid_out(features, torch.float32, "channels_last"), 0, HEIGHT
    with on_threads(1):
        lowering.run(fine_bins, features, rois)
        result, peak = with_peak_memory(lambda: lowering.run(fine_bins, features, rois))
    assert peak < result.nbytes + 20 * 2**20  # 16 MB for the unfinished RoIs, and the lists of taps
    assert_matches(result[::50], fine_bins(features, rois[::50]))


def test_an_infinite_map_gives_infinity_not_nan(lowering):
    """Bins of one RoI touch two, three or four cells along an axis."""
    features = torch.full((1, CHANNELS, HEIGHT, WIDTH), torch.inf)
    corners = torch.arange(1200.0)[:, None] % 97 + torch.tensor([2.013, 2.013, 11.41, 11.41])
    rois = torch.nn.functional.pad(corners, (1, 0))
    assert two_samples(features, rois).isposinf().all()
    assert lowering.run(two_samples, features, rois).isposinf().all()
