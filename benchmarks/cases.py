"""What is measured. Inputs are seeded, so each process builds the same ones."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.models.detection import roi_heads

from inductor_detops.zoo.detectors import build_detector, detector_names
from inductor_detops.zoo.seeded import seed_weights

IMAGE = torch.tensor([1216.0, 800.0])
MAP = (200, 304)


@dataclass(frozen=True)
class Work:
    """``function`` is what gets compiled, and ``call(function)`` what gets timed."""

    function: Callable[..., Any]
    call: Callable[[Callable[..., Any]], Any]


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    build: Callable[[], Work]
    contenders: tuple[str, ...] = ("eager", "stock", "detops")


def inference(function: Callable[..., Any], *args: Any) -> Work:
    return Work(function, torch.no_grad()(lambda run: run(*args)))


def scattered_boxes(count: int) -> Tensor:
    """Sides are log-uniform from 16 to 400 px, and each box lies inside the image."""
    sides = torch.empty(count, 2).uniform_(math.log(16), math.log(400)).exp()
    corners = torch.rand(count, 2) * (IMAGE - sides)
    return torch.cat([corners, corners + sides], 1)


def clustered_boxes(count: int) -> Tensor:
    """Clusters of 30: each corner strays from its cluster's by a deviation of 5% of the side."""
    centres = scattered_boxes(-(-count // 30)).repeat_interleave(30, 0)[:count]
    return centres + 0.05 * torch.randn(count, 4) * (centres[:, 2:] - centres[:, :2]).repeat(1, 2)


def _rois(count: int) -> Tensor:
    return torch.nn.functional.pad(scattered_boxes(count), (1, 0))


def _scores(count: int) -> Tensor:
    """No two are equal: torchvision's ``batched_nms`` leaves the order of ties open."""
    return torch.randperm(count) / count


def _nms(boxes: Callable[[int], Tensor], count: int, threshold: float) -> Work:
    return inference(lambda *given: torchvision.ops.nms(*given, threshold), boxes(count), _scores(count))


def _batched_nms() -> Work:
    inputs = scattered_boxes(4750), _scores(4750), torch.randint(5, (4750,))
    return inference(lambda *given: torchvision.ops.batched_nms(*given, 0.7), *inputs)


def _pooling(op: str, count: int, layout: torch.memory_format = torch.contiguous_format) -> tuple[Any, ...]:
    options = {"sampling_ratio": 2} if "align" in op else {}
    # The position-sensitive ops get R-FCN's map: 21 classes by 7×7 bins, at stride 16.
    channels, size, scale = (21 * 49, (50, 76), 1 / 16) if op.startswith("ps_") else (256, MAP, 1 / 4)
    features, rois, pool = torch.randn(1, channels, *size), _rois(count), getattr(torchvision.ops, op)
    if op == "ps_roi_pool":
        # torchvision's backward is wrong for RoIs that touch the last row or column, so none does.
        rois = rois * 0.9
    return lambda features: pool(features, rois, 7, scale, **options), features.contiguous(memory_format=layout)


def _multiscale() -> tuple[Any, ...]:
    names = ["0", "1", "2", "3"]
    pooler, boxes = torchvision.ops.MultiScaleRoIAlign(names, 7, 2), [scattered_boxes(1000)]
    maps = [torch.randn(1, 256, MAP[0] >> level, MAP[1] >> level) for level in range(4)]
    return lambda *maps: pooler(dict(zip(names, maps, strict=True)), boxes, [(800, 1216)]), *maps


def _deformable() -> tuple[Any, ...]:
    def convolve(input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        return torchvision.ops.deform_conv2d(input, offset, weight, bias, padding=1, mask=mask)

    weight = torch.randn(256, 256, 3, 3) / 48
    return (
        convolve,
        torch.randn(1, 256, 50, 76),
        torch.randn(1, 18, 50, 76),
        weight,
        torch.randn(256),
        torch.rand(1, 9, 50, 76),
    )


def _forward(make: Callable[..., tuple[Any, ...]], *options: Any) -> Work:
    return inference(*make(*options))


def _backward(make: Callable[..., tuple[Any, ...]], *options: Any) -> Work:
    """The backward pass alone: the forward pass runs once, on the first call."""
    function, *inputs = make(*options)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    kept: list[Tensor] = []

    def call(run: Callable[..., Tensor]) -> Any:
        with torch._functorch.config.patch(donated_buffer=False):
            if not kept:
                output = run(*inputs)
                kept.extend([output, torch.randn(output.shape, generator=torch.Generator().manual_seed(0))])
            return torch.autograd.grad(kept[0], inputs, kept[1], retain_graph=True)

    return Work(function, call)


def _paste() -> Work:
    inputs = torch.rand(100, 1, 28, 28), scattered_boxes(100)
    return inference(lambda *given: roi_heads.paste_masks_in_image(*given, (800, 1216)), *inputs)


def _keypoints() -> Work:
    maps = interpolate(torch.randn(20, 17, 14, 14), (56, 56)) + torch.randn(20, 17, 56, 56)
    return inference(lambda *given: roi_heads.heatmaps_to_keypoints(*given)[1], maps, scattered_boxes(20))


def photograph() -> Tensor:
    import skimage.data

    image = torch.from_numpy(skimage.data.coffee()).permute(2, 0, 1).float() / 255
    return interpolate(image[None], (480, 640), mode="area")[0].contiguous()


def _detector(name: str) -> Work:
    image = photograph()
    return inference(seed_weights(build_detector(name), image), [image])


def _training_step() -> Work:
    image = photograph()
    model = seed_weights(build_detector("maskrcnn_resnet50_fpn"), image).train()
    # As when fine-tuning torchvision's COCO model: the stem and the first stage stay fixed.
    for name, parameter in model.backbone.body.named_parameters():
        parameter.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
    boxes = scattered_boxes(8) * 0.5
    y, x = torch.arange(480)[:, None], torch.arange(640)
    masks = torch.stack([(x >= x1) & (y >= y1) & (x < x2) & (y < y2) for x1, y1, x2, y2 in boxes]).byte()
    target = {"boxes": boxes, "labels": torch.randint(1, 91, (8,)), "masks": masks}

    def step(run: Callable[..., dict[str, Tensor]]) -> dict[str, Tensor]:
        model.zero_grad()
        losses = run([image], [target])
        torch.stack(list(losses.values())).sum().backward()
        return {name: loss.detach() for name, loss in losses.items()}

    return Work(model, step)


def _cases() -> Iterator[Case]:
    ops = {
        "nms, 5,000 scattered, IoU 0.7": partial(_nms, scattered_boxes, 5000, 0.7),
        "nms, 5,000 clustered, IoU 0.5": partial(_nms, clustered_boxes, 5000, 0.5),
        "nms, 20,000 scattered, IoU 0.7": partial(_nms, scattered_boxes, 20000, 0.7),
        "batched_nms, 4,750 in 5 classes, IoU 0.7": _batched_nms,
        "roi_align, 1,000 RoIs, NCHW": partial(_forward, _pooling, "roi_align", 1000),
        "roi_align, 1,000 RoIs, channels-last": partial(_forward, _pooling, "roi_align", 1000, torch.channels_last),
        "roi_align backward, 512 RoIs": partial(_backward, _pooling, "roi_align", 512),
    }
    for name, make in {
        "multi-level roi_align{}, 1,000 RoIs": [_multiscale],
        "roi_pool{}, 300 RoIs": [_pooling, "roi_pool", 300],
        "ps_roi_align{}, 300 RoIs": [_pooling, "ps_roi_align", 300],
        "ps_roi_pool{}, 300 RoIs": [_pooling, "ps_roi_pool", 300],
        "deform_conv2d{}, 256 to 256, 3×3, 50×76": [_deformable],
    }.items():
        ops[name.format("")], ops[name.format(" backward")] = partial(_forward, *make), partial(_backward, *make)
    yield from (Case("ops", name, build) for name, build in ops.items())
    # Stock torch.compile would unroll these two loops over the detections.
    yield Case("ops", "pasting 100 masks, 800×1216", _paste, ("eager", "detops"))
    yield Case("ops", "keypoints of 20 detections", _keypoints, ("eager", "detops"))
    for name in detector_names():
        yield Case("model" if name == "maskrcnn_resnet50_fpn" else "zoo", name, partial(_detector, name))
    yield Case("training", "maskrcnn_resnet50_fpn, training step", _training_step, ("eager", "detops"))


CASES = {case.name: case for case in _cases()}
SUITES = tuple(dict.fromkeys(case.suite for case in CASES.values()))
