"""One program for 1 to N images, with thresholds as inputs."""

import re

import pytest
import torch
from torch import nn
from torchvision.ops import nms, roi_align

import inductor_detops
from examples.yolo_postprocess import postprocess
from tests.deploy.batches import (
    GREY,
    Yolo,
    as_batch,
    as_bytes,
    as_tensors,
    assert_flat_as_eager,
    in_eager,
    in_onnx,
    run_as,
    small_yolo,
)
from tests.detectors import photograph

slow, onnx = pytest.mark.slow, pytest.mark.onnx
IMAGES = [as_bytes(photograph("astronaut", (100, 130))), as_bytes(torch.full((3, 41, 150), GREY))]
IMAGES.append(as_bytes(photograph("coffee", (64, 65))))
VALUES = 0.2, 0.5, 20


@pytest.fixture(scope="module")
def yolo():
    return small_yolo()


@pytest.fixture(scope="module")
def program(yolo):
    return inductor_detops.export(yolo, IMAGES[:1], max_images=3, thresholds=True)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_bytes_in_any_number_at_any_thresholds(yolo, program, count):
    detect, images, counts = program.module(), IMAGES[:count], set()
    for values in VALUES, (0.3, 0.2, 50), (0.2, 0.9, 3), (0.2, 0.5, 0):
        expected = in_eager(yolo, images, values)
        assert_flat_as_eager(detect(*as_batch(images, (3, 20)), *as_tensors(values)), images, expected)
        counts.add(len(expected[0]["boxes"]))
        assert not any(len(found["boxes"]) for found in expected[1:2])
    assert len(counts) == 4
    assert (yolo.conf_thres, yolo.iou_thres, yolo.max_det) == (0.25, 0.45, 30)


def test_a_smaller_batch_is_less_work(program):
    def rows(count):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            program.module()(*as_batch([IMAGES[0]] * count), *as_tensors(VALUES))
        events = profile.function_events
        return [[each.input_shapes[0][0] for each in events if each.name == name] for name in names]

    names = "aten::conv2d", "aten::pad", "aten::max", "detops::tunable_nms"
    (layers, pads, cells, boxes), (_, all_pads, all_cells, all_boxes) = rows(1), rows(3)
    assert layers == [1, 1, 1] and rows(2)[0] == [2, 2, 2]
    for alone, together in (pads, all_pads), (cells, all_cells), (boxes, all_boxes):
        assert all(together) and alone == [together[0], 0, 0]


BATCH, SIZES = as_batch(IMAGES[:2])
GOOD = BATCH, SIZES, *as_tensors(VALUES)
BAD_CALLS = {
    "no images": ((BATCH[:0], SIZES[:0], *GOOD[2:]), "images holds 0 images, but the program was exported for 1 to 3"),
    "too many": ((*as_batch(IMAGES + IMAGES[:1]), *GOOD[2:]), "images holds 4 images"),
    "floats": ((BATCH / 255, *GOOD[1:]), r"exported for \[B,3,H,W\] of torch.uint8"),
    "a list": ((IMAGES, *GOOD[1:]), "images is a list, but must be a tensor"),
    "int32": ((BATCH, SIZES.int(), *GOOD[2:]), "sizes is a tensor of torch.int32, but must be a tensor of torch.int64"),
    "one size": ((BATCH, SIZES[:1], *GOOD[2:]), r"sizes has shape \[1, 2\], but must be \[2, 2\]"),
    "too large": ((BATCH, SIZES + 1, *GOOD[2:]), "sizes must hold each image's height and width, from 3 up to"),
    "too small": (
        (BATCH, SIZES.clamp(max=2), *GOOD[2:]),
        "sizes must hold each image's height and width, from 3 up to",
    ),
    "a number": ((*GOOD[:2], 0.5, *GOOD[3:]), "score_threshold is a float, but must be a tensor of torch.float32"),
    "float limit": ((*GOOD[:4], torch.tensor(5.0)), "max_detections is a tensor of torch.float32"),
    "1-d": ((*GOOD[:3], torch.tensor([0.5]), GOOD[4]), r"iou_threshold has shape \[1\], but must have no dimensions"),
    "negative": ((*GOOD[:4], torch.tensor(-1)), "max_detections is negative"),
    "too few": (GOOD[:2], r"takes \(images, sizes, score_threshold, iou_threshold, max_detections\), but got 2"),
}
# What a file says where PyTorch's own check or the package's comes first.
IN_FILES = {
    "no images": r"images must hold from 1 to 3|size\(\)\[0\] >= 1",
    "too many": r"size\(\)\[0\] <= 3|\b4\b.*\b3\b",
    "floats": "dtype",
    "int32": "dtype",
    "one size": r"size\(\)\[0\] ==|\b1\b.*\b2\b",
    "float limit": "dtype",
    **{name: BAD_CALLS[name][1] for name in ("too large", "too small", "negative")},
}


def test_bad_calls_are_named(program):
    detect = program.module()
    for args, message in BAD_CALLS.values():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            detect(*args)


@slow
@pytest.mark.parametrize("form", ["portable", "package"])
def test_files_refuse_them_too_and_go_on(enabled, yolo, program, form, tmp_path):
    calls = {name: BAD_CALLS[name][0] for name in IN_FILES} | {"good": GOOD}
    outcomes = run_as(form, program, calls, tmp_path)
    assert_flat_as_eager(outcomes.pop("good"), IMAGES[:2], in_eager(yolo, IMAGES[:2], VALUES))
    assert {name: text for name, text in outcomes.items() if not re.search(IN_FILES[name], text)} == {}


@onnx
def test_onnx_refuses_too_many_and_clamps_sizes(yolo, program):
    detect = in_onnx(program)
    assert_flat_as_eager(
        detect(IMAGES[0][None], SIZES[:1] + 100, *GOOD[2:]), IMAGES[:1], in_eager(yolo, IMAGES[:1], VALUES)
    )
    for name in "too many", "no images":
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            detect(*BAD_CALLS[name][0])


@slow
def test_int8(yolo, program):
    calibrated = inductor_detops.deploy.quantize(program, IMAGES)
    assert "int8" in str(calibrated.graph)
    one_by_one = inductor_detops.deploy.quantize(
        inductor_detops.export(yolo, IMAGES[:1], max_images=1), IMAGES
    ).module()
    images = [IMAGES[0], IMAGES[0].flip(2)]
    expected = [one_by_one(*as_batch([image])) for image in images]
    expected = [{key: value for key, value in found.items() if key != "image"} for found in expected]
    assert all(len(found["boxes"]) for found in expected)
    assert_flat_as_eager(calibrated.module()(*as_batch(images), *as_tensors((0.25, 0.45, 30))), images, expected)


class OneByOne(Yolo):
    def forward(self, images):
        return [Yolo.forward(self, [image])[0] for image in images]


class WritesItsBatch(Yolo):
    def pad(self, images):
        batch = images[0].new_zeros(len(images), 3, 64, 72)
        for padded, image in zip(batch, images, strict=True):
            padded[:, :, :65].copy_(image - GREY)
        return batch


class Letterbox(Yolo):
    """Its batch has one size, and its post-processing starts on the whole batch."""

    def forward(self, images):
        resized = []
        for image in images:
            longest = max(image.shape[1:])
            square = nn.functional.pad(image - GREY, (0, longest - image.shape[2], 0, longest - image.shape[1]))
            resized.append(nn.functional.interpolate(square[None], (64, 64), mode="bilinear"))
        rows = self.predict(torch.cat(resized))
        best = rows[..., 4].topk(20, dim=1).indices
        found = postprocess(rows.gather(1, best[..., None].expand(-1, -1, rows.shape[2])), 0.1)
        for each, image in zip(found, images, strict=True):
            each["boxes"] = each["boxes"] * (max(image.shape[1:]) / 64)
        return found


class Unknown(Yolo):
    def pad(self, images):
        return torch.einsum("bchw,c->bchw", super().pad(images), torch.ones(3))


class AlwaysFinds(Yolo):
    def forward(self, images):
        found = []
        for rows in self.predict(self.pad(images)):
            best = rows[rows[:, 4] >= rows[:, 4].max()]
            torch._check(best.shape[0] >= 1)
            found.append({"boxes": best[:1, :4], "scores": best[:1, 4], "labels": best[:1, 5:].argmax(1)})
        return found


@slow
@pytest.mark.parametrize(
    ("kind", "layers"),
    [(OneByOne, {0, 1}), (WritesItsBatch, {1}), (Unknown, {2}), (AlwaysFinds, {1}), (Letterbox, {1})],
)
def test_other_ways_to_write_a_model(kind, layers, caplog):
    model, images = small_yolo(kind), [photograph(name, (64, 65)) for name in ("coffee", "astronaut")]
    detect = inductor_detops.export(model, images, max_images=2, fixed_size=kind is WritesItsBatch).module()
    assert ("3 of the model's layers run on 2 images" in caplog.text) == (kind is Unknown)
    assert_flat_as_eager(detect(*as_batch(images)), images, in_eager(model, images))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        assert_flat_as_eager(flat := detect(*as_batch(images[:1])), images[:1], in_eager(model, images[:1]))
    assert len(flat["boxes"])
    assert {each.input_shapes[0][0] for each in profile.function_events if each.name == "aten::conv2d"} == {1, *layers}
    if kind is WritesItsBatch:
        with pytest.raises(RuntimeError, match="Each row of sizes must be 64, 65"):
            detect(images[0][None], torch.tensor([[60, 65]]))


class Pair(nn.Module):
    """Two boxes whose IoU is 3/10, with scores of 0.7 and 0.6."""

    def __init__(self, before=lambda batch: batch):
        super().__init__()
        self.before = before
        self.eval()

    def forward(self, images, conf=0.1, iou=0.5, max_det=9):
        found = []
        for image in self.before(torch.stack([image.mean((1, 2)) for image in images])):
            boxes, scores = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]]), torch.tensor([0.7, 0.6]) + 0 * image.sum()
            rows = (scores > conf).nonzero()[:, 0]
            keep = rows[nms(boxes[rows], scores[rows], iou)[:max_det]]
            found.append({"boxes": boxes[keep], "scores": scores[keep]})
        return found


IMAGE = torch.ones(3, 4, 5)


@pytest.mark.parametrize("form", ["program", pytest.param("package", marks=slow), pytest.param("onnx", marks=onnx)])
def test_a_float32_threshold_means_the_number_that_was_written(enabled, form, tmp_path):
    model = Pair()
    triples = [(0.1, 0.3, 9), (0.1, 0.300001, 9), (0.6, 0.5, 9), (0.599999, 0.5, 9), (0.7, 0.5, 9), (0.1, 0.5, 1)]
    assert [len(model([IMAGE], *values)[0]["boxes"]) for values in triples] == [1, 2, 1, 2, 0, 1]
    program = inductor_detops.export(model, [IMAGE], max_images=1, thresholds=True)
    calls = {str(values): (*as_batch([IMAGE]), *as_tensors(values)) for values in triples}
    assert [len(found["boxes"]) for found in run_as(form, program, calls, tmp_path).values()] == [1, 2, 1, 2, 0, 1]


def test_thresholds_alone_keep_the_list():
    detect = inductor_detops.export(Pair(), [IMAGE], thresholds=True).module()
    torch.testing.assert_close(detect([IMAGE], *as_tensors((0.65, 0.5, 9))), Pair()([IMAGE], 0.65))


class Around(nn.Module):
    def __init__(self, *parts, **attributes):
        super().__init__()
        self.parts = nn.ModuleList(parts)
        vars(self).update(attributes)
        self.eval()

    def forward(self, images):
        return Pair()(images, getattr(self, "read", lambda: 0.1)(), self.nms_thresh, self.max_det)


def test_a_threshold_is_never_ignored():
    known = {"nms_thresh": 0.5, "max_det": 9}
    branching = Around(score_thresh=0.1, read=lambda: 0.1 if branching.score_thresh > 0 else 0.2, **known)
    for model, message in [
        (Around(**known), "its score_threshold was not found.*score_thresh"),
        (Around(score_thresh=0.1, **known), "model.score_thresh was taken for its score_threshold, but has no effect"),
        (Around(Around(conf=0.1), Around(conf=0.2), **known), "could be model.parts.0.conf or model.parts.1.conf"),
        (branching, "its Python branches on a threshold"),
    ]:
        before = dict(vars(model))
        with pytest.raises((RuntimeError, ValueError), match=message):
            inductor_detops.export(model, [IMAGE], thresholds=True)
        assert vars(model) == before


def test_what_export_refuses():
    for options, message in [
        ({"max_images": 0}, "max_images is 0, but must be at least"),
        ({"max_images": 2.0}, "max_images is 2.0, but must be an int"),
        ({"max_images": 2, "padded": True}, "padded=True gives results of a fixed size"),
        ({"thresholds": True, "padded": True}, "padded=True gives results of a fixed size"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            inductor_detops.export(Pair(), [IMAGE], **options)


@slow
@pytest.mark.parametrize(
    "mix", [lambda batch: batch - batch.mean(0), lambda batch: batch - batch[-1], lambda batch: batch.flip(0)]
)
def test_a_model_that_mixes_images_is_refused(mix):
    with pytest.raises(RuntimeError, match="mixes the images of a call"):
        inductor_detops.export(Pair(mix), [IMAGE], max_images=2)


class Halves(nn.Module):
    def forward(self, images):
        count, box = len(images), torch.tensor([[0.0, 0, 3, 3]])
        halves = torch.stack(images).unflatten(2, (2, 4)).transpose(1, 2).flatten(0, 1) * 2
        scores = roi_align(halves, [box] * 2 * count, 1).mean((1, 2, 3)).view(count, 2)
        return [{"boxes": box.repeat(2, 1), "scores": each} for each in scores]


@slow
def test_rois_on_several_maps_of_each_image():
    model, batch = Halves().eval(), torch.rand(3, 3, 8, 8)
    detect = inductor_detops.export(model, [batch[0]], max_images=3, fixed_size=True).module()
    for count in 1, 2, 3:
        expected = torch.cat([found["scores"] for found in model(list(batch[:count]))])
        torch.testing.assert_close(detect(batch[:count], torch.full((count, 2), 8))["scores"], expected)


class Shares(nn.Module):
    def forward(self, images):
        scores = [image[:, 0, 0] for image in images]
        total = torch.cat([*scores, torch.ones(1)]).sum()
        return [{"boxes": each[:, None].repeat(1, 4), "scores": each / total} for each in scores]


@slow
def test_a_sum_over_the_rows_of_several_images_is_warned_of(caplog):
    inductor_detops.export(Shares().eval(), [torch.rand(3, 8, 8)], max_images=3, fixed_size=True)
    assert "sum.default runs over rows of several images" in caplog.text
