"""Inputs of the kinds that users of the RoI ops and of deformable convolution report, on every path."""

import math
import re
import time

import pytest
import torch
import torchvision
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cases.calls import ROI_CALLS, deform_conv2d, deform_conv2d_inputs, roi_inputs
from tests.cases.memory import with_peak_memory
from tests.paths import ramp
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples.draw import Draw
from tests.threads import on_threads

every_roi_op = pytest.mark.parametrize("call", ROI_CALLS.values(), ids=ROI_CALLS)


def assert_right_both_ways(path, call, features, rois):
    output, grad = path.run_backward(call.function, features, rois)
    assert_matches(output, call.reference(features, rois))
    assert_matches(grad, call.reference_gradient(features, rois, ramp(output)))
    return output, grad


@every_roi_op
@pytest.mark.parametrize("autocast", [False, True])
def test_precise_rois(path, call, autocast):
    # Each pixel holds its distance from x = 1000, exactly. In bf16 the RoI would start at 1000.
    features = (torch.arange(1016) - 1000).expand(1, 4, 4, -1).bfloat16()
    rois = torch.tensor([[0, 1001.3, 0, 1005.3, 2]])
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = path.run(call.function, features, rois)
    assert output.dtype == torch.bfloat16
    assert_matches(output, call.reference(features, rois))
    first_bin = {"roi_align": 1.8, "ps_roi_align": 1.8, "multiscale_roi_align": 2.3, "roi_pool": 3, "ps_roi_pool": 1.5}
    assert output[0, 0, 0, 0].item() == pytest.approx(first_bin[call.name], abs=0.01)


def apply(op, *arguments):
    return op(*arguments)


@pytest.mark.parametrize("name", [*ROI_CALLS, "deform_conv2d"])
def test_autocast(path, name):
    (entry,) = (entry for qualified, entry in OPS_BY_NAME.items() if qualified.endswith(f"::{name}"))
    arguments = list(next(entry.samples()))
    arguments[0] = tree_map_only(torch.Tensor, torch.Tensor.bfloat16, arguments[0])
    with torch.autocast("cpu", torch.bfloat16):
        results = path.run(apply, entry.op, *arguments)
    output, *indices = tree_leaves(results)
    assert output.dtype == torch.bfloat16
    assert all(index.dtype == torch.int32 for index in indices)
    assert_matches(results, entry.reference(*arguments))


@every_roi_op
def test_wrong_roi_shape(path, call):
    features, rois = roi_inputs()
    with pytest.raises(RuntimeError, match=r"rois has shape \[4,4\], but \[K,5\] was expected.*list of one \[L,4\]"):
        path.run(call.function, features, rois[:, 1:])


@every_roi_op
def test_no_rois(path, call):
    features, _ = roi_inputs()
    output, grad = path.run_backward(call.function, features, torch.zeros(0, 5))
    assert output.shape == (0, 2 if call.name.startswith("ps_") else 8, 2, 2)
    assert torch.equal(grad, torch.zeros_like(features))


@every_roi_op
@pytest.mark.parametrize("index", [-1, 5, 1, math.nan])
def test_batch_index(path, call, index):
    features, rois = roi_inputs()
    bad = rois.clone()
    bad[3, 0] = index
    # The text of an assertion in an ATen graph is fixed, so the decomposition names the row only in eager.
    message = rf"rois\[3\] has batch index {index}, but the input holds 1 image \(valid: 0\)"
    if path.name == "decomposition":
        message = f"{call.name}: rois holds a batch index that names no image"
    with pytest.raises(RuntimeError, match=message):
        path.run_backward(call.function, features, bad)
    assert_right_both_ways(path, call, features, rois)


@every_roi_op
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_roi(path, call, value):
    features, rois = roi_inputs()
    others = [0, 2, 3]
    expected = call.reference(features, rois)
    incoming = ramp(expected)
    expected_grad = call.reference_gradient(features, rois, incoming.index_fill(0, torch.tensor(1), 0))
    # A loss on a NaN output sends NaN back.
    incoming[1] = math.nan
    for corner in range(1, 5):
        bad = rois.clone()
        bad[1, corner] = value
        output, grad = path.run_backward(call.function, features, bad, grad=incoming)
        assert output[1].isnan().all()
        assert_matches(output[others], expected[others])
        assert_matches(grad, expected_grad)


@every_roi_op
@pytest.mark.parametrize("corners", [(0, 0, 1e9, 1e9), (-5e8, -5e8, 5e8, 5e8), (0, 1, 1e9, 5), (-3e38, 0, 3e38, 3e38)])
def test_huge_roi_gets_an_answer_or_a_clear_error_at_once(path, call, corners):
    features, rois = roi_inputs()
    expected, _ = path.run_backward(call.function, features, rois)
    rois[2, 1:] = torch.tensor(corners)
    started = time.process_time()
    try:
        output, grad = path.run_backward(call.function, features, rois)
    except RuntimeError as error:
        assert re.search(r"rois\[2\] is .* long.*Clip the boxes", str(error))
    else:
        assert_matches(output[[0, 1, 3]], expected[[0, 1, 3]])
        assert output.isfinite().all() and grad.isfinite().all()
    assert time.process_time() - started < 1  # visiting 1e9 samples along even one axis takes longer


@pytest.mark.parametrize("name", ["roi_align", "ps_roi_align"])
def test_huge_roi_counts_the_samples_off_the_map(path, name):
    features, rois = roi_inputs()
    rois[2, 1:] = torch.tensor([0, 0, 1e9, 1e9])
    output, _ = path.run_backward(ROI_CALLS[name].function, torch.ones_like(features), rois)
    # Samples fall on whole pixels, and those at 0 to 8 count as on the map.
    assert output[2, :, 0, 0].tolist() == pytest.approx([9**2 / 5e8**2] * output.shape[1], rel=1e-5, abs=0)
    assert (output[2].flatten(1)[:, 1:] == 0).all()


@every_roi_op
def test_empty_box(path, call):
    features, _ = roi_inputs()
    rois = torch.tensor([[0, 3, 1, 3, 6], [0, 6, 1, 1, 6], [0, 6, 6, 1, 1], [0, 3.5, 2, 3, 2]])
    output, _ = assert_right_both_ways(path, call, features, rois)
    assert output.isnan().any() == (call.name == "ps_roi_align")


def test_border_of_ps_roi_pool(path):
    features, rois = roi_inputs()
    rois[:] = torch.tensor([0, 2, 2, 8, 8])
    call = ROI_CALLS["ps_roi_pool"]
    output, grad = assert_right_both_ways(path, call, features, rois)
    # The forward never reads the last row or column, and the gradient is its transpose.
    assert not grad[:, :, 7].any() and not grad[:, :, :, 7].any()
    torch.testing.assert_close((grad * features).sum(), (output * ramp(output)).sum())


def align_to_seven(features, rois, sampling_ratio):
    return torchvision.ops.roi_align(features, rois, 7, 0.25, sampling_ratio)


@pytest.mark.parametrize("sampling_ratio", [2, -1])
def test_deterministic_backward(path, sampling_ratio):
    draw = Draw(0)
    features, rois = draw.normal(1, 256, 38, 50).float(), draw.rois(512, 1, 152, 200).float()
    incoming = draw.normal(512, 256, 7, 7).float()

    def gradient():
        return path.run_backward(align_to_seven, features, rois, sampling_ratio, grad=incoming)[1]

    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with on_threads(2):
            first = gradient()
            second, peak = with_peak_memory(gradient)
    finally:
        torch.use_deterministic_algorithms(deterministic)
    assert torch.equal(first, second)
    backward = OPS_BY_NAME["torchvision::_roi_align_backward"].reference
    assert_matches(first[:, :4], backward(incoming[:, :4], rois, 0.25, 7, 7, 1, 4, 38, 50, sampling_ratio, False))
    # All samples at once, with a weight for each of their four pixels, would be 16 times the output or far more.
    assert peak < 8 * (incoming.nbytes + features.nbytes)


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (1, (1, 18, 3, 5), r"offset has shape \[1,18,3,5\], but \[1,18,4,5\] was expected"),
        (1, (1, 20, 4, 5), r"offset has shape \[1,20,4,5\], but \[1,18,4,5\] was expected"),
        (1, (2, 18, 4, 5), r"offset has shape \[2,18,4,5\], but \[1,18,4,5\] was expected"),
        (4, (1, 18, 4, 5), r"mask has shape \[1,18,4,5\], but \[1,9,4,5\] was expected"),
    ],
)
def test_wrong_offsets(path, index, shape, message):
    inputs = deform_conv2d_inputs()
    inputs[index] = torch.zeros(shape)
    graphs = len(path.sources)
    with pytest.raises(RuntimeError, match=message):
        path.run(deform_conv2d, *inputs)
    assert len(path.sources) == graphs  # it was raised while tracing
