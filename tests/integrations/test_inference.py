"""Small forms of each detector family, compiled whole."""

import concurrent.futures
import gc

import pytest
import torch
from torch._dynamo.utils import counters

import inductor_detops
from benchmarks.checks import share_found_again
from tests import detectors
from tests.cases.memory import resident_bytes
from tests.compiling import graphs_at_most, no_eager_kernels
from tests.detectors import SIZES, assert_same_detections, check_many_one_and_none, photograph, share_on_bf16_grid

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _inference(enabled):
    with torch.no_grad():
        yield


def check(compiled, model, images):
    expected = model(images)
    assert all(len(found["boxes"]) for found in expected)
    assert_same_detections(compiled(images), expected)


def test_mask_rcnn_on_two_images_with_many_one_and_no_detections():
    model = detectors.small_mask_rcnn()
    with graphs_at_most(1):
        check_many_one_and_none(torch.compile(model, fullgraph=True), model, [photograph(), photograph("coffee")])


@slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_mask_rcnn_on_any_size_from_any_thread_for_any_time(dynamic):
    model = detectors.small_mask_rcnn()
    compiled = torch.compile(model, dynamic=dynamic)
    pictures = [[photograph("coffee", size)] for size in SIZES]
    with graphs_at_most(1 if dynamic else 2):
        for images in pictures:
            check(compiled, model, images)
        with no_eager_kernels():
            alone = [compiled(images) for images in pictures]
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            torch.testing.assert_close(
                list(pool.map(torch.no_grad()(compiled), pictures * 3)), alone * 3, rtol=0, atol=0
            )

        def resident_after(calls):
            for call in range(calls):
                compiled([torch.rand(3, 64 + call % 97, 64 + call % 61)])
            gc.collect()
            return resident_bytes()

        settled = resident_after(50)
        assert resident_after(500) - settled < 8 << 20


@slow
def test_batches_of_mixed_sizes():
    model = detectors.small_faster_rcnn()
    compiled = torch.compile(model, fullgraph=True)
    with graphs_at_most(2):
        for first, second in [(0, 1), (0, 2), (3, 6), (5, 5), (4, 0)]:
            check(compiled, model, [photograph("coffee", SIZES[first]), photograph("astronaut", SIZES[second])])


def test_resized_and_padded_sizes_are_eagers_to_the_pixel():
    transform = detectors.small_faster_rcnn(min_size=33, max_size=97).transform
    compiled = torch.compile(transform, dynamic=True, fullgraph=True)
    below_the_exact_size = 0
    with graphs_at_most(1):
        for height in range(20, 130):
            for width in (7, 151, 3 * height):
                images = [torch.rand(3, height, width)]
                (ours, _), (eagers, _) = compiled(images), transform(images)
                assert ours.image_sizes == eagers.image_sizes
                torch.testing.assert_close(ours.tensors, eagers.tensors, rtol=0, atol=1e-3)
                below_the_exact_size += 33 not in eagers.image_sizes[0] and 97 not in eagers.image_sizes[0]
    assert below_the_exact_size  # Integer arithmetic would have got these wrong.


@slow
@pytest.mark.parametrize(
    ("options", "count"),
    [({"box_score_thresh": 0.9999}, 0), ({"box_detections_per_img": 1}, 1)],
    ids=["nothing", "one"],
)
def test_mask_rcnn_set_to_find(options, count):
    model, images = detectors.small_mask_rcnn(**options), [photograph("coffee", SIZES[0])]
    expected = model(images)
    assert len(expected[0]["boxes"]) == count
    assert_same_detections(torch.compile(model, fullgraph=True)(images), expected)


@pytest.mark.parametrize(
    ("family", "dynamic"),
    [
        pytest.param(family, dynamic, marks=[] if dynamic and family == "ssd" else [slow])
        for family in ("keypoint_rcnn", "retinanet", "fcos", "ssd")
        for dynamic in (None, True)
    ],
)
def test_the_other_families(family, dynamic):
    model = getattr(detectors, f"small_{family}")()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic)
    with graphs_at_most(1):
        for size in SIZES[: 4 if dynamic else 1]:
            check(compiled, model, [photograph("coffee", size)])
        with no_eager_kernels():
            compiled([photograph("astronaut", size)])


@pytest.mark.parametrize("family", ["keypoint_rcnn", "retinanet", "fcos"])
def test_the_other_families_without_inductor(family):
    model = getattr(detectors, f"small_{family}")()
    check(torch.compile(model, fullgraph=True, backend="eager"), model, [photograph("coffee", SIZES[0])])


def test_ssds_graph_does_not_grow_with_its_classes():
    nodes = []
    for classes in (3, 91):
        torch.compiler.reset()
        counters.clear()
        model = detectors.small_ssd(classes)
        check(torch.compile(model, fullgraph=True, backend="eager"), model, [photograph()])
        nodes.append(counters["stats"]["calls_captured"])
    assert nodes[0] == nodes[1]


@slow
def test_inference_with_gradients_on():
    model = detectors.small_mask_rcnn()
    with torch.enable_grad():
        check(torch.compile(model, fullgraph=True), model, [photograph("coffee", SIZES[0])])


@slow
@pytest.mark.parametrize(("option", "fast"), [("cpp_wrapper", True), ("freezing", True), ("freezing", False)])
def test_mask_rcnn_with_inductors_options(option, fast):
    model, settings = detectors.small_mask_rcnn(), inductor_detops.Settings(fast_convolution=fast)
    with inductor_detops.enable(settings), torch._inductor.config.patch({option: True}):
        check(torch.compile(model, fullgraph=True), model, [photograph("coffee", SIZES[0])])


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("ssd", "autocast"),
        *(pytest.param("mask_rcnn", dtype, marks=slow) for dtype in (torch.bfloat16, torch.float16)),
        *(pytest.param(family, "autocast", marks=slow) for family in ("mask_rcnn", "keypoint_rcnn", "retinanet")),
    ],
    ids=str,
)
def test_geometry_stays_fp32_in_low_precision(family, precision):
    model, image = getattr(detectors, f"small_{family}")(), photograph(size=(448, 448))
    (precise,) = model([image])
    if precision != "autocast":
        model, image = model.to(precision), image.to(precision)
    with graphs_at_most(1), torch.autocast("cpu", enabled=precision == "autocast"):
        (found,) = torch.compile(model)([image])
    assert found["boxes"].dtype == torch.float32
    assert share_on_bf16_grid(found["boxes"], image) < 0.1
    assert share_found_again(precise, found) > 0.5


@slow
def test_fcos_decodes_its_bf16_distances_in_fp32():
    """Its corners are short sums, and many lie on bf16's grid by chance. So each is held to the exact one."""
    model, image, seen = detectors.small_fcos(), photograph(size=(448, 448)), {}
    model.head.register_forward_hook(lambda _, __, outputs: seen.update(outputs))
    model.anchor_generator.register_forward_hook(lambda _, __, anchors: seen.update(anchors=anchors[0]))
    (precise,) = model([image])
    anchors = seen["anchors"]
    with graphs_at_most(1), torch.autocast("cpu"):
        (found,) = torch.compile(model)([image])
    (distances,) = seen["bbox_regression"]
    assert (distances.dtype, found["boxes"].dtype) == (torch.bfloat16, torch.float32)

    def furthest_from(decoded):
        boxes = decoded.float().clamp(0, 128) * 448 / 128
        return (found["boxes"][:, None] - boxes).abs().amax(2).amin(1).max()

    assert furthest_from(model.box_coder.decode(distances.float(), anchors)) < 1e-4
    assert furthest_from(model.box_coder.decode(distances, anchors)) > 0.1
    assert share_found_again(precise, found) > 0.5
