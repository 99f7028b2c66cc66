"""A hand-written detector, and the comparison of a program for batches with eager on lists."""

import contextlib

import torch
from torch import nn

import inductor_detops
from examples.yolo_postprocess import postprocess
from inductor_detops.deploy.onnx import to_onnx
from tests.deploy import onnx_runtime
from tests.deploy.alone import build_package, run_package, run_saved
from tests.detectors import CLASSES, assert_same_detections

GREY = 0.5


class Yolo(nn.Module):
    """One level at stride 8, on a batch that it pads itself. On grey it finds nothing."""

    def __init__(self):
        super().__init__()
        self.conf_thres, self.iou_thres, self.max_det = 0.25, 0.45, 30
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.SiLU(inplace=True))
        self.head = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1), nn.SiLU(), nn.Conv2d(16, 5 + CLASSES, 1))

    def pad(self, images):
        height, width = ((max(image.shape[axis] for image in images) + 7) // 8 * 8 for axis in (1, 2))
        return torch.stack(
            [nn.functional.pad(x - GREY, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
        )

    def predict(self, batch):
        cells = self.head(self.stem(batch)).permute(0, 2, 3, 1).sigmoid()
        ys, xs = torch.meshgrid(torch.arange(cells.shape[1]), torch.arange(cells.shape[2]), indexing="ij")
        cells[..., :2] = (cells[..., :2] + torch.stack([xs, ys], -1)) * 8
        cells[..., 2:4] = cells[..., 2:4] * 48
        return cells.flatten(1, 2)

    def forward(self, images):
        return postprocess(self.predict(self.pad(images)), self.conf_thres, self.iou_thres, 200, self.max_det)


def small_yolo(kind=Yolo):
    torch.manual_seed(0)
    model = kind().eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=3 * layer.weight[0].numel() ** -0.5)
            nn.init.zeros_(layer.bias)
    model.head[-1].bias.data[4] = -2
    return model


def as_batch(images, spare=(0, 0)):
    """Its padding would spoil any result that it reached."""
    sizes = torch.tensor([image.shape[1:] for image in images])
    shape = (len(images), 3, *(sizes.amax(0) + torch.tensor(spare)).tolist())
    batch = torch.full(shape, torch.nan if images[0].is_floating_point() else 255, dtype=images[0].dtype)
    for padded, image in zip(batch, images, strict=True):
        padded[:, : image.shape[1], : image.shape[2]] = image
    return batch, sizes


def as_tensors(values):
    return tuple(map(torch.tensor, values))


def as_bytes(image):
    return (image * 255).round().byte()


@contextlib.contextmanager
def thresholds_set(model, values):
    owner = getattr(model, "roi_heads", model)
    names = ("conf_thres", "iou_thres", "max_det")
    names = names if isinstance(model, Yolo) else ("score_thresh", "nms_thresh", "detections_per_img")
    before = dict(vars(owner))
    vars(owner).update(zip(names, values, strict=False))
    yield
    vars(owner).update(before)


@torch.no_grad()
def in_eager(model, images, values=()):
    with thresholds_set(model, values):
        return model([image if image.is_floating_point() else image / 255 for image in images])


def assert_flat_as_eager(flat, images, expected):
    assert list(flat) == [*expected[0], "image"]
    assert flat["image"].tolist() == [index for index, each in enumerate(expected) for _ in each["boxes"]]
    found = [{key: flat[key][flat["image"] == index] for key in expected[0]} for index in range(len(images))]
    for each, image in zip(found, images, strict=True):
        if "masks" in each:
            height, width = image.shape[1:]
            assert not each["masks"][..., height:, :].any() and not each["masks"][..., width:].any()
            each["masks"] = each["masks"][..., :height, :width]
    assert_same_detections(found, expected)


def in_onnx(program):
    translated = to_onnx(program)
    onnx_runtime.operators(translated)
    inputs, outputs = (
        [value.name for value in each] for each in (translated.model.graph.inputs, translated.model.graph.outputs)
    )
    assert inputs == ["images", "sizes", "score_threshold", "iou_threshold", "max_detections"]
    return lambda *args: dict(zip(outputs, translated(*args), strict=True))


def run_as(form, program, calls, folder):
    """Files run in a process that has torch alone."""
    if form == "package":
        return run_package(build_package(program, folder / "package.pt2"), calls)
    if form == "portable":
        torch.export.save(inductor_detops.decompose(program), folder / "portable.pt2")
        return run_saved(folder / "portable.pt2", calls)
    detect = in_onnx(program) if form == "onnx" else program.module()
    return {name: detect(*args) for name, args in calls.items()}
