"""Very many boxes and very large tensors, on the C++ kernels."""

import pytest
import torch
import torchvision

from tests.cases.calls import BINS, ROI_CALLS
from tests.cases.memory import with_peak_memory
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples import nms as reference
from tests.samples.draw import Draw


def nms(boxes, scores):
    return torchvision.ops.nms(boxes, scores, 0.5)


def test_many_boxes(lowering):
    # Boxes in different tiles cannot touch, so the quadratic reference can take a tile at a time.
    count, draw = 400_000, Draw(0)
    tile = draw.integers(0, 400, count)
    origin = torch.stack([tile % 20, tile // 20], 1).repeat(1, 2) * 300
    boxes, scores = (draw.boxes(count, 100, 100) + origin).float(), draw.uniform(count).float()

    lowering.run(nms, boxes[:100].clone(), scores[:100].clone(), dynamic=True)
    keep, peak = with_peak_memory(lambda: lowering.run(nms, boxes, scores, dynamic=True))
    assert torch.equal(keep, reference.batched_nms(boxes, scores, tile, 0.5))
    assert count // 10 < len(keep) < count
    assert peak < 500 * count  # one bit for each pair would be 50,000 bytes a box


def best_ten(boxes, scores):
    return nms(boxes, scores)[:10]


def test_more_boxes_than_the_kernel_can_number(lowering):
    boxes, scores = torch.ones(1, 4).expand(2**31, 4), torch.ones(1).expand(2**31)
    with pytest.raises(RuntimeError, match="there are 2147483648 boxes, but at most 2147483647 fit"):
        lowering.run(best_ten, boxes, scores)


def many_rois(draw, output_channels):
    """Small RoIs for just over 2³¹ output elements, and then three of any size."""
    small = torch.tensor([0.0, 0, 0, 1, 1]).expand(2**31 // (output_channels * BINS**2) + 1, -1)
    return torch.cat([small, draw.rois(3, 1, 4, 4).float()])


@pytest.mark.slow
@pytest.mark.parametrize("call", ROI_CALLS.values(), ids=ROI_CALLS)
def test_large_pooled_tensor(lowering, call):
    draw, channels = Draw(0), 4096
    features = draw.normal(1, channels * (BINS**2 if call.name.startswith("ps_") else 1), 4, 4).bfloat16()
    rois = many_rois(draw, channels)
    output = lowering.run(call.function, features, rois)
    assert output.numel() > 2**31
    # An even number of RoIs is cut off, which leaves each on its level.
    assert len(rois) % 2 == 0
    assert_matches(output[-4:], call.reference(features, rois[-4:]))


def align_backward(grad, rois):
    return torch.ops.torchvision._roi_align_backward(grad, rois, 1.0, BINS, BINS, 1, grad.shape[1], 4, 4, 1, True)


@pytest.mark.slow
def test_large_gradient(lowering):
    draw, channels = Draw(0), 4096
    rois = many_rois(draw, channels)
    grad = torch.zeros(len(rois), channels, BINS, BINS, dtype=torch.bfloat16)
    grad[-3:] = draw.normal(3, channels, BINS, BINS)
    backward = OPS_BY_NAME["torchvision::_roi_align_backward"].reference
    expected = backward(grad[-3:], rois[-3:], 1.0, BINS, BINS, 1, channels, 4, 4, 1, True)
    assert_matches(lowering.run(align_backward, grad, rois), expected)


def paste(masks, boxes):
    return torch.ops.detops.paste_masks(masks, boxes, 1024, 1024, 1)


@pytest.mark.slow
def test_large_pasted_tensor(lowering):
    draw, count = Draw(0), 2050
    masks, boxes = draw.uniform(count, 1, 7, 7).bfloat16(), draw.boxes(count, 1024, 1024).float()
    output = lowering.run(paste, masks, boxes)
    assert output.numel() > 2**31
    assert_matches(output[-2:], OPS_BY_NAME["detops::paste_masks"].reference(masks[-2:], boxes[-2:], 1024, 1024, 1))


def deform(input, offset, weight):
    return torchvision.ops.deform_conv2d(input, offset, weight)


@pytest.mark.slow
def test_large_convolved_tensor(lowering):
    draw, images = Draw(0), 2050
    input, offset = draw.normal(images, 1, 32, 32).bfloat16(), draw.normal(images, 2, 32, 32).float()
    weight = draw.normal(1024, 1, 1, 1).bfloat16()
    output = lowering.run(deform, input, offset, weight)
    assert output.numel() > 2**31
    assert_matches(output[-2:], deform(input[-2:].float(), offset[-2:], weight.float()).bfloat16())
