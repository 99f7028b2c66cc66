"""``export(..., padded=True)``: results of a fixed number of rows, and no shape that depends on what is found."""

import io

import pytest
import torch
from torchvision.ops import nms

import inductor_detops
from inductor_detops.deploy.onnx import to_onnx
from tests import detectors
from tests.detectors import assert_same_detections, photograph


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def check(results, expected, rows):
    """Returns the counts."""
    cut = []
    for padded in map(dict, results):
        count = padded.pop("count")
        assert (count.dtype, count.shape) == (torch.int64, ())
        assert all(len(value) == rows and not value[count:].any() for value in padded.values())
        cut.append({key: value[:count] for key, value in padded.items()})
    assert_same_detections(cut, expected)
    return [len(found["boxes"]) for found in cut]


def assert_no_shape_depends_on_data(program):
    called = {str(node.target) for node in program.graph.nodes}
    assert "detops.masked_nms.default" in called
    assert not called & {"aten.nonzero.default", "detops.batched_nms.default", "torchvision.nms.default"}


class Spots(torch.nn.Module):
    """A hand-written head: a box around each bright pixel."""

    def __init__(self, finish=lambda keep: keep[:10]):
        super().__init__()
        self.finish = finish
        self.eval()

    def forward(self, images):
        results = []
        for image in images:
            centres, scores = (image[0] > 0.9).nonzero().flip(1), image[1][image[0] > 0.9]
            boxes = torch.cat([centres - 2, centres + 2], 1).float()
            keep = self.finish(nms(boxes, scores, 0.1))
            results.append({"boxes": boxes[keep], "scores": scores[keep], "labels": torch.ones_like(keep)})
        return results


def spotted(height, width, brightness):
    return brightness * torch.rand(3, height, width, generator=torch.Generator().manual_seed(height))


@pytest.fixture(scope="module")
def spots():
    return inductor_detops.export(Spots(), [spotted(20, 30, 1), spotted(9, 8, 1)], padded=True)


def check_spots(run):
    counts = []
    for images in ([spotted(40, 31, 1), spotted(5, 6, 1)], [spotted(3, 3, 0.5), spotted(25, 25, 1)]):
        counts += check(run(images), Spots()(images), rows=10)
    assert counts[0] == counts[3] == 10 and 0 < counts[1] < 10 and counts[2] == 0


def test_many_few_and_none_in_images_of_any_size(spots):
    assert_no_shape_depends_on_data(spots)
    check_spots(spots.module())


def test_it_is_saved_and_loaded(spots):
    torch.export.save(spots, file := io.BytesIO())
    file.seek(0)
    check_spots(torch.export.load(file).module())


@pytest.mark.slow
def test_as_a_portable_program(spots):
    check_spots(inductor_detops.decompose(spots).module())


@pytest.mark.slow
def test_as_a_package(spots, enabled, tmp_path):
    path = torch._inductor.aoti_compile_and_package(spots, package_path=str(tmp_path / "spots.pt2"))
    check_spots(torch._inductor.aoti_load_package(path))


@pytest.mark.onnx
def test_under_onnx_runtime(spots):
    program = to_onnx(spots)

    def run(images):
        outputs = iter(program(images))
        return [{key: next(outputs) for key in ("boxes", "scores", "labels", "count")} for _ in images]

    check_spots(run)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda keep: keep, r"nothing limits the number of its detections\. Cut them off"),
        (lambda keep: keep[:10].flip(0), r"flip.* needs the number of rows that are left, since it mixes the rows"),
    ],
    ids=["no limit", "no padded form"],
)
def test_a_model_that_cannot_be_padded_is_refused(finish, message):
    model = Spots(finish)
    with pytest.raises(RuntimeError, match=message):
        inductor_detops.export(model, [spotted(20, 30, 1)], padded=True)
    assert not model._forward_hooks


def test_one_count_must_fit_every_key():
    class Mixed(Spots):
        def forward(self, images):
            return [{**found, "sure": found["scores"][found["scores"] > 0.5]} for found in super().forward(images)]

    with pytest.raises(RuntimeError, match="'sure' does not have one row for each box"):
        inductor_detops.export(Mixed(), [spotted(20, 30, 1)], padded=True)


def test_results_must_be_detections():
    class Scores(torch.nn.Module):
        def forward(self, images):
            return images[0].sum()

    with pytest.raises(TypeError, match="it must return a list with a dict for each image"):
        inductor_detops.export(Scores().eval(), [spotted(20, 30, 1)], padded=True)


@pytest.mark.parametrize(
    "family",
    ["ssd", *(pytest.param(name, marks=pytest.mark.slow) for name in ("retinanet", "fcos", "keypoint_rcnn"))],
)
def test_detectors(family):
    model = getattr(detectors, f"small_{family}")()
    program = inductor_detops.export(model, [photograph()], padded=True)
    assert_no_shape_depends_on_data(program)
    for images in ([photograph()], [photograph("chelsea", (333, 211))]):
        assert check(program.module()(images), model(images), rows=20) != [0]


@pytest.mark.slow
def test_mask_rcnn_as_a_package(enabled, tmp_path):
    model = detectors.small_mask_rcnn(box_score_thresh=0.72)
    program = inductor_detops.export(model, [photograph(), photograph("coffee")], padded=True)
    assert_no_shape_depends_on_data(program)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "detector.pt2"))
    package, counts = torch._inductor.aoti_load_package(path), []
    for images in ([photograph(), photograph("chelsea", (333, 211))], [photograph("coffee"), torch.zeros(3, 40, 50)]):
        counts += check(package(images), model(images), rows=20)
    assert any(0 < count < 20 for count in counts), counts
