"""What is measured. Inputs are seeded, so each process builds the same ones."""

import importlib
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision.models.detection import roi_heads

from inductor_detops._compat.dispatcher import find_op
from inductor_detops.ops.definition import DEFINITIONS
from inductor_detops.ops.inputs import Scene
from inductor_detops.zoo.detectors import build_detector, detector_names
from inductor_detops.zoo.seeded import seed_weights

from . import checks, extensions, libraries, peers, small_calls
from .inputs import CLUSTER, boxes_at_constant_density, clustered_boxes, photograph
from .ways import IN_BF16
from .work import USUAL, Case, Work, backward, fine_tuned, forward, inference, training

MAP = (200, 304)
SWEEP_COUNTS = (10, 40, 100, 400, 1000, 4000, 10_000, 40_000, 100_000, 400_000)
_WITH_PEERS = ("eager", "stock", "onnxruntime", "openvino", "detops")
_EVERY_WAY = (*USUAL, "warm", "stages", "bf16", "frozen", "package", "int8")
_THRESHOLDS = {"scattered": 0.7, "clustered": 0.5}


def _nms(draw: Callable[[Scene, int], Tensor], count: int, threshold: float) -> Work:
    scene = Scene()
    boxes, scores = draw(scene, count), scene.scores(count)
    rivals = {"onnxruntime": peers.onnxruntime_nms, "openvino": peers.openvino_nms}
    return replace(
        inference(lambda *given: torchvision.ops.nms(*given, threshold), boxes, scores),
        rivals={kind: partial(forms, boxes, scores, threshold) for kind, forms in rivals.items()},
        verify=lambda keep: checks.is_greedy_nms(keep, boxes, scores, threshold),
    )


def _roi_align(layout: torch.memory_format) -> Work:
    features, rois = torch.randn(1, 256, *MAP).contiguous(memory_format=layout), Scene().scattered_rois(1000)
    options = 7, 1 / 4, 2
    rivals = {"onnxruntime": peers.onnxruntime_roi_align, "openvino": peers.openvino_roi_align}
    return replace(
        inference(lambda features: torchvision.ops.roi_align(features, rois, *options), features),
        rivals={kind: partial(forms, features, rois, *options) for kind, forms in rivals.items()},
    )


def _batched_nms() -> Work:
    scene = Scene()
    inputs = scene.scattered_boxes(4750), scene.scores(4750), torch.randint(5, (4750,))
    return inference(lambda *given: torchvision.ops.batched_nms(*given, 0.7), *inputs)


def _nms_by_class(draw: Callable[[Scene, int], Tensor], count: int, classes: int, threshold: float) -> Work:
    scene = Scene()
    inputs = draw(scene, count), scene.scores(count), torch.arange(count) // CLUSTER % classes
    return inference(lambda *given: torchvision.ops.batched_nms(*given, threshold), *inputs)


def _pooling(op: str, count: int) -> tuple[Any, ...]:
    options = {"sampling_ratio": 2} if "align" in op else {}
    # The position-sensitive ops get R-FCN's map: 21 classes by 7×7 bins, at stride 16.
    channels, size, scale = (21 * 49, (50, 76), 1 / 16) if op.startswith("ps_") else (256, MAP, 1 / 4)
    features, rois, pool = torch.randn(1, channels, *size), Scene().scattered_rois(count), getattr(torchvision.ops, op)
    if op == "ps_roi_pool":
        # torchvision's backward is wrong for RoIs that touch the last row or column, so none does.
        rois = rois * 0.9
    return lambda features: pool(features, rois, 7, scale, **options), features


def _multiscale() -> tuple[Any, ...]:
    names = ["0", "1", "2", "3"]
    pooler, boxes = torchvision.ops.MultiScaleRoIAlign(names, 7, 2), [Scene().scattered_boxes(1000)]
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


def _fresh_zeros(*shape: int) -> Tensor:
    """On huge pages, as our kernel asks for. Without them, faulting the pages in takes several times as long."""
    memory = mmap.mmap(-1, 4 * math.prod(shape), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).view(shape).zero_()


def _paste() -> Work:
    inputs, shape = (torch.rand(100, 1, 28, 28), Scene().scattered_boxes(100)), (100, 1, 800, 1216)
    fills = {"torch.zeros": partial(torch.zeros, shape), "zeros on huge pages": partial(_fresh_zeros, *shape)}
    work = inference(lambda *given: roi_heads.paste_masks_in_image(*given, shape[2:]), *inputs)
    return replace(work, rivals={"fill": lambda: dict(fills)})


def _keypoints() -> Work:
    maps = interpolate(torch.randn(20, 17, 14, 14), (56, 56)) + torch.randn(20, 17, 56, 56)
    return inference(lambda *given: roi_heads.heatmaps_to_keypoints(*given)[1], maps, Scene().scattered_boxes(20))


def _seeded(name: str) -> nn.Module:
    return seed_weights(build_detector(name), photograph())


def detection(model: nn.Module) -> Work:
    return inference(model, [photograph()])


def _training_step(model: nn.Module) -> Work:
    return training(fine_tuned(model).train(), photograph())


def _ops() -> Iterator[Case]:
    for count in (5000, 20_000):
        for kind, draw in (("scattered", Scene.scattered_boxes), ("clustered", clustered_boxes)):
            name = f"nms, {count:,} {kind}, IoU {_THRESHOLDS[kind]}"
            yield Case("ops", name, partial(_nms, draw, count, _THRESHOLDS[kind]), _WITH_PEERS)
    yield Case("ops", "batched_nms, 4,750 in 5 classes, IoU 0.7", _batched_nms)
    for name, layout in (("NCHW", torch.contiguous_format), ("channels-last", torch.channels_last)):
        yield Case("ops", f"roi_align, 1,000 RoIs, {name}", partial(_roi_align, layout), _WITH_PEERS)
    yield Case("ops", "roi_align backward, 512 RoIs", partial(backward, _pooling, "roi_align", 512))
    for name, make in {
        "multi-level roi_align{}, 1,000 RoIs": [_multiscale],
        "roi_pool{}, 300 RoIs": [_pooling, "roi_pool", 300],
        "ps_roi_align{}, 300 RoIs": [_pooling, "ps_roi_align", 300],
        "ps_roi_pool{}, 300 RoIs": [_pooling, "ps_roi_pool", 300],
        "deform_conv2d{}, 256 to 256, 3×3, 50×76": [_deformable],
    }.items():
        yield Case("ops", name.format(""), partial(forward, *make))
        yield Case("ops", name.format(" backward"), partial(backward, *make))
    # Stock torch.compile would unroll these two loops over the detections.
    yield Case("ops", "pasting 100 masks, 800×1216", _paste, ("eager", "fill", "detops"))
    yield Case("ops", "keypoints of 20 detections", _keypoints, ("eager", "detops"))


def _sweep() -> Iterator[Case]:
    candidates = ("eager", "onnxruntime", "openvino", "detops")  # stock torch.compile runs eager's kernel
    for kind, threshold in _THRESHOLDS.items():
        draw = partial(boxes_at_constant_density, clustered=kind == "clustered")
        for count in SWEEP_COUNTS:
            build = partial(_nms, draw, count, threshold)
            yield Case("sweep", f"nms sweep, {count:,} {kind}", build, candidates, series=kind, count=count)


def _portable() -> Iterator[Case]:
    for kind, draw in (("scattered", Scene.scattered_boxes), ("clustered", clustered_boxes)):
        for count in (1000, 5000, 20_000):
            name = f"portable nms, {count:,} {kind}, IoU {_THRESHOLDS[kind]}"
            yield Case("portable", name, partial(_nms, draw, count, _THRESHOLDS[kind]), ("eager", "portable"))
            for classes in (5, 80):
                build = partial(_nms_by_class, draw, count, classes, _THRESHOLDS[kind])
                name = f"portable batched_nms, {count:,} {kind} in {classes} classes, IoU {_THRESHOLDS[kind]}"
                yield Case("portable", name, build, ("eager", "portable"))


def _models() -> Iterator[Case]:
    main = "maskrcnn_resnet50_fpn"
    for name in detector_names():
        suite, candidates = ("model", _EVERY_WAY) if name == main else ("zoo", USUAL)
        yield Case(suite, name, detection, candidates, checks.same_detections, partial(_seeded, name))
    name, model = f"{main}, training step", partial(_seeded, main)
    yield Case("training", name, _training_step, ("eager", "detops"), checks.similar_losses, model)


def _libraries() -> Iterator[Case]:
    for library, name, build in libraries.detectors():
        check = partial(checks.same_detections, crops_masks=library == "ultralytics")
        yield Case("libraries", f"{library} {name}", _on_its_example, check=check, model=build)


def _compared() -> Iterator[Case]:
    """The detectors that meet other runtimes."""
    case = partial(Case, "runtimes", candidates=(*_WITH_PEERS, *IN_BF16), check=checks.same_detections)
    for name, file in (("YOLO11n", "yolo11n.yaml"), ("YOLO11m", "yolo11m.yaml"), ("RT-DETR-l", "rtdetr-l.yaml")):
        model = partial(libraries.detector, partial(libraries.ultralytics_model, file), (640, 640))
        yield case(name, _on_its_example, model=model, needs=("ultralytics",))
    yield case("RetinaNet", detection, model=partial(_seeded, "retinanet_resnet50_fpn"))
    yield case("SSDLite", detection, model=partial(_seeded, "ssdlite320_mobilenet_v3_large"))
    yield case("Mask R-CNN", detection, model=partial(_seeded, "maskrcnn_resnet50_fpn"))


def _layers() -> Iterator[Case]:
    for case in _compared():
        yield replace(case, suite="layers", name=f"convolutions of {case.name}", candidates=("stock", "detops"))


def _on_its_example(model: nn.Module) -> Work:
    return inference(model, [model.example.clone()])


def _sample(modules: Sequence[str], name: str) -> Work:
    for module in modules:  # Each candidate's process has to learn of their ops.
        importlib.import_module(module)
    op = find_op(name)
    return inference(lambda *given: op(*given), *DEFINITIONS[name].sample(Scene()))


def samples(modules: Sequence[str] = ()) -> list[Case]:
    """Each op on the sample that its definition holds, with those that ``modules`` register."""
    for module in modules:
        importlib.import_module(module)
    names = [op.name for op in DEFINITIONS.values() if op.sample]
    return [Case("samples", name, partial(_sample, modules, name), ("eager", "detops")) for name in names]


CASES = {
    case.name: case
    for cases in (_ops, small_calls.cases, extensions.cases, _sweep, _portable, _models, _libraries, _compared, _layers)
    for case in cases()
}
SUITES = (*dict.fromkeys(case.suite for case in CASES.values()), "samples")
