"""Our ops against the compiled ones of detectron2 and mmcv, and against the Python of MMDetection and Ultralytics."""

import importlib

import pytest
import torch

import inductor_detops
from benchmarks.ways import WAYS
from inductor_detops import ops
from tests.cases.exact import exact_iou
from tests.cases.test_rotated_boxes import pairs
from tests.samples import OPS_BY_NAME, assert_matches, nms_variants, rotated
from tests.samples.draw import Draw

pytestmark = pytest.mark.integrations
INPUTS = 10_000


@pytest.fixture
def detectron2():
    pytest.importorskip("detectron2.layers")
    return torch.ops.detectron2


def scenes(size, scale):
    """Of boxes in threes, and scores."""
    draw = Draw(0)
    for _ in range(INPUTS):
        yield (draw.around(draw.boxes(size // 3, scale, scale), 3).float(), draw.scores(size)), draw


def test_rotated_iou(detectron2):
    first, second = pairs(INPUTS)
    theirs = torch.cat([detectron2.box_iou_rotated(a[None], b[None])[0] for a, b in zip(first, second, strict=True)])
    ours, exact = ops.box_iou_rotated(first, second, aligned=True), exact_iou(first, second)
    differs = (ours - theirs).abs() > 1e-4
    print(f"{differs.sum()} differ, by up to {(ours - theirs).abs().max()}")
    assert differs.sum() < INPUTS / 20
    assert (ours - exact).abs().max() < 1e-6


def test_rotated_nms(detectron2):
    differing = dropped = 0
    for (upright, scores), draw in scenes(24, 100):
        boxes, threshold = draw.turned(upright).float(), float(draw.uniform(1)) * 0.8 + 0.1
        ours = ops.nms_rotated(boxes, scores, threshold)
        dropped += len(boxes) - len(ours)
        if not torch.equal(ours, detectron2.nms_rotated(boxes, scores, threshold)):
            order, differing = scores.argsort(descending=True), differing + 1
            assert torch.equal(ours, order[rotated.nms_rotated_mask(boxes[order].double(), None, threshold)])
    print(f"{differing} differ")
    assert differing < INPUTS / 100 and dropped > INPUTS


@pytest.mark.parametrize("ratio", [0, 2])
def test_rotated_roi_align(detectron2, ratio):
    draw = Draw(0)
    rois = draw.rois(INPUTS, 2, 80, 100)
    rois = torch.cat([rois[:, :1], draw.turned(rois[:, 1:])], 1)
    maps, grad = draw.normal(2, 3, 20, 25).requires_grad_(), draw.normal(INPUTS, 3, 3, 2)
    with torch.enable_grad():
        ours = ops.roi_align_rotated(maps, rois, (3, 2), 0.25, ratio)
    assert_matches(ours, detectron2.roi_align_rotated_forward(maps, rois, 0.25, 3, 2, ratio))
    expected = detectron2.roi_align_rotated_backward(grad, rois, 0.25, 3, 2, *maps.shape, ratio)
    assert_matches(torch.autograd.grad(ours, maps, grad)[0], expected)

    # In fp32 a sample at the map's very edge can be rounded off it.
    maps, rois = maps.detach().float(), rois.float()
    ours = ops.roi_align_rotated(maps, rois, (3, 2), 0.25, ratio)
    differs = (ours - detectron2.roi_align_rotated_forward(maps, rois, 0.25, 3, 2, ratio)).abs().flatten(1).amax(
        1
    ) > 1e-4
    print(f"{differs.sum()} differ")
    exact = OPS_BY_NAME["detops::roi_align_rotated"].reference
    assert_matches(
        ours[differs], exact([maps], rois[differs], torch.zeros(differs.sum()).long(), [0.25], 3, 2, ratio, True)
    )


@pytest.mark.skipif(bool(WAYS["mmcv"].lacking()), reason="mmcv is installed without its extension")
@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_soft_nms(method):
    theirs, differing = importlib.import_module("mmcv._ext").softnms, 0
    for (boxes, scores), _ in scenes(24, 100):
        found, scores = torch.empty(24, 5), scores + torch.linspace(0, 0.01, 24)
        keep = theirs(boxes, scores, found, 0.3, 0.5, 0.05, 1 + (method == "gaussian"), 0)
        ours, expected = ops.soft_nms(boxes, scores, method=method, min_score=0.05), (keep, found[: len(keep), 4])
        if not torch.equal(ours[0], keep):
            keep, decayed = nms_variants.soft_nms(boxes.double(), scores, None, method == "gaussian", 0.3, 0.5, 0.05)
            expected, differing = (keep, decayed.float()), differing + 1
        assert_matches(ours, expected)
    print(f"{differing} differ")
    assert differing < INPUTS / 100


@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_matrix_nms(method):
    inductor_detops.provide_mmcv_ops()
    from mmdet.models.layers import mask_matrix_nms

    draw = Draw(0)
    for _ in range(INPUTS):
        masks, labels, scores = (
            draw.uniform(8, 6, 7) < 0.3 + draw.uniform(8, 1, 1) / 2,
            draw.integers(0, 2, 8),
            draw.scores(8),
        )
        decayed, _, _, keep = mask_matrix_nms(masks, labels, scores, kernel=method, sigma=2.0)
        ours, our_scores = ops.matrix_nms(masks, scores, method=method, sigma=0.5, classes=labels)
        assert_matches(our_scores[ours.argsort()], decayed[keep.argsort()])


@pytest.mark.parametrize("probabilistic", [False, True])
def test_fast_nms(probabilistic):
    from ultralytics.utils import metrics, nms

    options, differing = {"iou_func": metrics.batch_probiou if probabilistic else metrics.box_iou}, 0
    for (boxes, scores), draw in scenes(24, 100):
        boxes = draw.turned(boxes).float() * torch.tensor([1, 1, 1, 1, 0.02]) if probabilistic else boxes
        ours = ops.fast_nms(boxes, scores, 0.6, probabilistic=probabilistic, radians=True, clockwise=True)
        if not torch.equal(ours, nms.TorchNMS.fast_nms(boxes, scores, 0.6, **options)):
            differing += 1
            assert torch.equal(ours, nms.TorchNMS.fast_nms(boxes.double(), scores, 0.6, **options))
    print(f"{differing} differ")
    assert differing < INPUTS / 100
