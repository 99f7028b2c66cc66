"""The ops on XLA tensors, against torchvision's CPU kernels."""

import math

import pytest
import torch
import torchvision
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_detops.deploy import register_decompositions
from inductor_detops.ops import nms_padded, nms_rotated_padded
from tests.cases import test_nms as cases
from tests.samples import OPS, OPS_BY_NAME, assert_matches
from tests.samples import nms as reference
from tests.samples.draw import Draw

pytestmark = pytest.mark.xla

globals().update((name, test) for name, test in vars(cases).items() if name.startswith("test_"))

READ_A_SCALAR = "aten::_local_scalar_dense"
MAIN_OPS = ("::nms", "::batched_nms", "::nms_padded", "::nms_rotated_mask", "::roi_align", "::_roi_align_backward")


class OnXla:
    """Moves the arguments over and the results back, and proves that at most scalars went to the CPU in between."""

    def __init__(self):
        import torch_xla.debug.metrics

        self.sync = torch_xla.sync
        self.metrics = torch_xla.debug.metrics

    def run(self, function, *args, dynamic=False):
        given = tree_map_only(torch.Tensor, lambda tensor: tensor.to("xla"), args)
        self.metrics.clear_all()
        results = function(*given)
        self.sync()
        assert all(result.device.type == "xla" for result in tree_leaves(results))
        results = tree_map_only(torch.Tensor, torch.Tensor.cpu, results)
        self.fallbacks = self.metrics.executed_fallback_ops()
        assert set(self.fallbacks) <= {READ_A_SCALAR}
        return results

    def count(self, event):
        return (self.metrics.metric_data(event) or [0])[0]


@pytest.fixture
def path():
    with register_decompositions("xla"):
        yield OnXla()


@pytest.mark.parametrize("entry", OPS, ids=repr)
def test_samples(path, entry):
    samples = list(entry.samples())
    for arguments in samples if entry.name.endswith(MAIN_OPS) else samples[:1]:
        assert_matches(path.run(entry.op, *arguments), entry.reference(*arguments))


@pytest.mark.parametrize("entry", [entry for entry in OPS if entry.name.endswith(MAIN_OPS)], ids=repr)
def test_wrong_arguments(path, entry):
    for arguments, message in entry.bad_samples():
        with pytest.raises(RuntimeError, match=message):
            path.run(entry.op, *arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_three_kinds_of_nms_with_fp32_boxes(path, dtype):
    boxes, scores = cases.crowd()
    scores, classes = scores.to(dtype), torch.arange(len(boxes)) % 3
    expected = reference.nms(boxes, scores, 0.5), reference.batched_nms(boxes, scores, classes, 0.5)
    assert 100 < len(expected[0]) < len(expected[1]) < len(boxes)
    assert_matches(path.run(torchvision.ops.nms, boxes, scores, 0.5), expected[0])
    assert_matches(path.run(torchvision.ops.batched_nms, boxes, scores, classes, 0.5), expected[1])

    def padded(boxes, scores, classes):
        return nms_padded(boxes, scores, 0.5, output_size=280, score_threshold=0.1, classes=classes)

    assert_matches(
        path.run(padded, boxes, scores, classes), reference.nms_padded(boxes, scores, 0.5, 280, 0.1, classes)
    )
    assert path.fallbacks == []


def test_nms_padded_stays_in_the_graph(path):
    def best_boxes(boxes, scores):
        indices, count = nms_padded(boxes * 2, scores, 0.5, output_size=1000)
        assert path.count("ExecuteTime") == 0
        return indices, count

    boxes, scores = cases.crowd(5000)
    for ranking in (scores, -scores):
        assert_matches(
            path.run(best_boxes, boxes, ranking), reference.nms_padded(boxes, ranking, 0.5, 1000, None, None)
        )
    assert path.count("CompileTime") == 0 and path.fallbacks == []


def test_the_rounds_of_nms_share_a_graph_and_leave_the_inputs_whole(path):
    def run(boxes, scores):
        boxes = boxes.clone().mul_(2)
        return torchvision.ops.nms(boxes, scores, 0.5), boxes

    boxes, scores = cases.crowd(4000)
    expected = reference.nms(boxes, scores, 0.5)
    assert len(expected) > 1000
    assert_matches(path.run(run, boxes, scores), (expected, 2 * boxes))
    assert path.count("CompileTime") <= 5 and path.count("ExecuteTime") > 8


def test_each_iou_is_rounded_as_the_reference_rounds_it(path):
    """The threshold is each pair's own IoU, and then the float below it. A fused multiply-add would miss some."""
    draw = Draw(0)
    for pair in (torch.tensor([10.0, 10, 90, 90]) + 9 * draw.uniform(60, 2, 4)).float():
        iou, scores = torchvision.ops.box_iou(pair, pair)[0, 1], torch.tensor([0.9, 0.8])
        for threshold, expected in [(iou, [0, 1]), (iou.nextafter(torch.zeros(())), [0])]:
            assert reference.nms(pair, scores, float(threshold)).tolist() == expected
            assert path.run(torchvision.ops.nms, pair, scores, float(threshold)).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
def test_roi_align_and_its_gradient(path, dtype, ratio, aligned):
    def run(features, rois, grad):
        features = features.detach().requires_grad_()
        output = torchvision.ops.roi_align(features, rois, 3, 0.5, ratio, aligned)
        return output.detach(), torch.autograd.grad(output, features, grad)[0]

    draw = Draw(0)
    features, rois, grad = draw.normal(2, 5, 9, 12), draw.rois(8, 2, 18, 24).float(), draw.normal(8, 5, 3, 3)
    features, grad = features.to(dtype), grad.to(dtype)
    expected = [tensor.to(dtype) for tensor in run(features.float(), rois, grad.float())]
    assert_matches(path.run(run, features, rois, grad), expected)


def test_odd_rois(path):
    entry = OPS_BY_NAME["torchvision::roi_align"]
    features, rois, *options = next(entry.samples())
    rois[2, 3] = math.nan
    assert_matches(path.run(entry.op, features, rois, *options), entry.reference(features, rois, *options))
    rois[3, 0] = 5
    with pytest.raises(RuntimeError, match=r"rois\[3\] has batch index 5"):
        path.run(entry.op, features, rois, *options)


def test_nms_padded_under_torch_compile(path):
    @torch.compile(backend="openxla", fullgraph=True)
    def best(boxes, scores):
        return nms_padded(boxes, scores, 0.5, output_size=20)

    boxes, scores = cases.crowd()
    for ranking in (scores, -scores):
        assert_matches(path.run(best, boxes, ranking), reference.nms_padded(boxes, ranking, 0.5, 20, None, None))
        assert path.fallbacks == []


def test_undone_it_is_stock_again():
    """Stock torch_xla copies the boxes to the CPU, where torchvision's kernel takes no mixed dtypes."""
    metrics = OnXla().metrics
    boxes, scores = (tensor.to("xla") for tensor in cases.ranked([cases.BOX] * 2))
    with register_decompositions("xla"):
        assert torchvision.ops.nms(boxes, scores.half(), 0.5).tolist() == [0]
    metrics.clear_all()
    assert torchvision.ops.nms(boxes, scores, 0.5).tolist() == [0]
    assert "torchvision::nms" in metrics.executed_fallback_ops()
    with pytest.raises(RuntimeError):
        torchvision.ops.nms(boxes, scores.half(), 0.5).cpu()


def test_nms_padded_needs_no_registration():
    path, (boxes, scores) = OnXla(), cases.crowd()
    result = path.run(lambda *given: nms_padded(*given, 0.5, output_size=20), boxes, scores.half())
    assert_matches(result, reference.nms_padded(boxes, scores.half(), 0.5, 20, None, None))
    assert path.fallbacks == []


def test_padded_rotated_nms(path):
    def padded(boxes, scores):
        return nms_rotated_padded(boxes, scores, 0.2, output_size=3)

    boxes = torch.tensor([[5, 5, 4, 6, 30.0], [5, 5, 4, 6, 35], [50, 50, 2, 2, 0]])
    indices, count = path.run(padded, boxes, torch.tensor([0.7, 0.9, 0.8]))
    assert (indices.tolist(), int(count)) == ([1, 2, -1], 2)
