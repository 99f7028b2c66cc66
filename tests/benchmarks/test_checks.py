import pytest
import torch
from torchvision.ops import nms, roi_align

from benchmarks import checks, peers
from benchmarks.cases import detection
from benchmarks.inputs import boxes_at_constant_density
from benchmarks.limits import stage_loads
from benchmarks.ways import WAYS
from inductor_detops.ops.inputs import Scene
from tests.detectors import WIDTH, small_mask_rcnn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("clustered", "threshold"), [(False, 0.7), (False, 0.1), (True, 0.5)])
def test_only_the_greedy_set_passes_for_it(clustered, threshold):
    boxes, scores = boxes_at_constant_density(Scene(), 2000, clustered), Scene(seed=1).scores(2000)
    keep = nms(boxes, scores, threshold)
    checks.is_greedy_nms(keep, boxes, scores, threshold)
    dropped = next(index for index in range(2000) if index not in keep)
    longer = torch.cat([keep, torch.tensor([dropped])])
    wrong = {
        "wrongly dropped": keep[:-1],
        "wrongly": longer[scores[longer].argsort(descending=True)],
        "order": keep.flip(0),
    }
    for message, indices in wrong.items():
        with pytest.raises(AssertionError, match=message):
            checks.is_greedy_nms(indices, boxes, scores, threshold)


def test_the_sweep_keeps_its_density():
    def share_kept(count):
        return len(nms(boxes_at_constant_density(Scene(), count, False), Scene(seed=1).scores(count), 0.4)) / count

    assert share_kept(6000) == pytest.approx(share_kept(1500), rel=0.15)


def test_masks_in_place_leave_out_those_that_moved_and_no_wrong_one():
    masks = torch.nn.functional.pad(0.01 + torch.rand(3, 1, 20, 20), (0, 4, 0, 4))
    boxes, moved = torch.tensor([[0.0, 0, 20, 20]] * 3), masks.roll(1, -1)

    def check(*found):
        results = ([{"boxes": boxes, "labels": torch.arange(3), "masks": each}] for each in (torch.cat(found), masks))
        return checks.similar_detections(*results, masks_in_place=True)

    assert check(masks[:1], moved[1:]).endswith("1 on the same pixels, and the median mask is off by 0.0%")
    with pytest.raises(AssertionError, match=r"off by 20\.0%"):
        check(0.8 * masks)
    with pytest.raises(AssertionError, match="0 on the same pixels"):
        check(moved)


def test_a_reference_with_nothing_in_it_passes_nothing():
    nothing = [{"boxes": torch.zeros(0, 4), "scores": torch.zeros(0), "labels": torch.zeros(0, dtype=torch.int64)}]
    for check in (checks.same_detections, checks.similar_detections):
        with pytest.raises(AssertionError):
            check(nothing, nothing)
    with pytest.raises(AssertionError, match="all zeros"):
        checks.same_tensors(torch.zeros(3), torch.zeros(3))
    assert checks.same_tensors(torch.tensor([0]), torch.tensor([0]))  # the first box alone is something


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
def test_every_form_of_a_peer_gives_torchvisions_result(peer):
    # Not importorskip: the peers are imported only with their telemetry off.
    if lacking := WAYS[peer].lacking():
        pytest.skip(f"needs {lacking[0]}")
    boxes, scores = Scene().scattered_boxes(500), Scene(seed=1).scores(500)
    for run in getattr(peers, f"{peer}_nms")(boxes, scores, 0.5).values():
        checks.same_tensors(torch.tensor(run()), nms(boxes, scores, 0.5))
    rois = torch.nn.functional.pad(boxes[:20], (1, 0))
    for layout in (torch.contiguous_format, torch.channels_last):
        features = torch.randn(1, 16, 50, 76).contiguous(memory_format=layout)
        for run in getattr(peers, f"{peer}_roi_align")(features, rois, 7, 1 / 16, 2).values():
            checks.same_tensors(torch.tensor(run()), roi_align(features, rois, 7, 1 / 16, 2))


def test_the_load_of_a_stage_is_that_of_its_layers():
    loads = stage_loads(detection(small_mask_rcnn()))
    assert loads["box head"]["flops"] == 2 * 60 * (WIDTH * 49 * 32 + 32 * 32 + 32 * 5 * 5)
    assert loads["pasting"] == {"flops": 0, "bytes": 20 * (4 * 480 * 640 + 16 + 8 + 4)}
    dense = [name for name, load in loads.items() if load["flops"]]
    assert dense == ["backbone", "FPN", "RPN head", "box head", "mask head"]
