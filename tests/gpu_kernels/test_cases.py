"""The reported cases that apply to the Triton kernels, and those whose answer differs on a GPU."""

import math

import pytest
import torch

from tests.cases import test_nms as nms_cases
from tests.cases import test_roi_ops as roi_cases
from tests.cases.calls import roi_inputs
from tests.gpu_kernels.paths import Interpreted, OnGpu, opened
from tests.paths import ramp
from tests.samples import assert_matches

# The first has another answer here. The others are sized or timed for machine code, and test_gpu_kernels.py has them.
LEFT_OUT = ("test_batch_index", "test_deterministic_backward", "test_equal_scores", "test_huge_roi_gets")

globals().update(
    (name, test)
    for module in (nms_cases, roi_cases)
    for name, test in vars(module).items()
    if name.startswith("test_") and not name.startswith(LEFT_OUT)
)


@pytest.fixture(scope="module", params=["interpreter", pytest.param("GPU", marks=pytest.mark.gpu)])
def path(request):
    with opened(Interpreted() if request.param == "interpreter" else OnGpu(request.getfixturevalue("gpu"))) as path:
        yield path


def test_equal_scores(path):
    boxes = [(20 * i, 0, 20 * i + 10, 10) for i in range(50)] * 2
    assert nms_cases.kept(path, boxes, scores=[0.5] * len(boxes)) == list(range(50))
    assert nms_cases.kept(path, [nms_cases.BOX] * 2, scores=[-0.0, 0.0]) == [0]


@roi_cases.every_roi_op
@pytest.mark.parametrize("index", [-1, 5, 1, math.nan])
def test_a_bad_batch_index_gives_nan(path, call, index):
    features, rois = roi_inputs()
    expected = call.reference(features, rois)
    expected_grad = call.reference_gradient(features, rois, ramp(expected).index_fill(0, torch.tensor(3), 0))
    rois[3, 0], expected[3] = index, math.nan
    assert_matches(path.run_backward(call.function, features, rois), (expected, expected_grad))


@roi_cases.every_roi_op
def test_huge_rois_take_a_bounded_number_of_steps(path, call):
    """The interpreter would never get through the samples of even one axis."""
    features, rois = roi_inputs()
    expected = call.reference(features, rois)
    rois[1:, 1:] = torch.tensor([(-5e8, -5e8, 5e8, 5e8), (0, 1, 1e9, 5), (-3e38, 0, 3e38, 3e38)])
    output, grad = path.run_backward(call.function, features, rois)
    assert_matches(output[0], expected[0])
    assert output.isfinite().all() and grad.isfinite().all()
