"""AOTInductor packages, built by stock PyTorch and run where only torch can be imported."""

import math
import re

import pytest
import torch
import torchvision
from torch.export import Dim

import inductor_detops
from tests import detectors
from tests.deploy.alone import (
    assert_as_eager,
    build_package,
    faded_to_one_detection,
    kernels_in,
    pictures_for,
    run_package,
)
from tests.detectors import photograph
from tests.samples import assert_matches
from tests.samples.draw import Draw


class PoolSurvivors(torch.nn.Module):
    def forward(self, features, rois, scores):
        keep = torchvision.ops.batched_nms(rois[:, 1:], scores, rois[:, 0].long(), 0.5)
        return keep, torchvision.ops.roi_align(features, rois[keep], 3, 0.5, 2)


def pool_inputs(count, height=20, width=24):
    draw = Draw(count)
    tensors = draw.normal(2, 4, height, width), draw.rois(count, 2, 2 * height, 2 * width), draw.uniform(count)
    return tuple(tensor.float().contiguous() for tensor in tensors)


def pool_program():
    count = {0: Dim("count")}
    sides = {2: Dim("height", min=4, max=64), 3: Dim("width", min=4)}
    return torch.export.export(PoolSurvivors(), pool_inputs(9), dynamic_shapes=(sides, count, count))


FEATURES, ROIS, SCORES = pool_inputs(40)
BAD_ROIS = torch.cat([ROIS[:-1], torch.tensor([[5.0, 0, 0, 9, 9]])])
REFUSED = {
    "batch index": ((FEATURES, BAD_ROIS, SCORES), r"rois\[\d+\] has batch index 5, but the input holds 2 images"),
    "dtype": ((FEATURES.byte(), ROIS, SCORES), "Input 0 of the package has another dtype than torch.float32"),
    "rank": ((FEATURES[0], ROIS, SCORES), "Input 0 of the package has 3 dimensions, but 4 were expected"),
    "fixed size": ((FEATURES, ROIS[:, 1:], SCORES), "Input 1 .* size 4 in dimension 1, but 5 was expected"),
    "tied size": ((FEATURES, ROIS, SCORES[:7]), "Input 2 .* size 7 in dimension 0, but 40 was expected"),
    "too small": ((FEATURES[..., :3], ROIS, SCORES), "size 3 in dimension 3, but at least 4 was expected"),
    "too large": (pool_inputs(3, 65), "size 65 in dimension 2, but 4 to 64 was expected"),
    "too few": ((FEATURES, ROIS), r"expected inputs vector size to be 3, but got 2"),
}
ACCEPTED = {
    "many": pool_inputs(300, 31, 17),
    "one": pool_inputs(1),
    "none": pool_inputs(0),
    "channels last": (FEATURES.to(memory_format=torch.channels_last), ROIS, SCORES),
    "views": (FEATURES[:, :, 2:, 1::2], ROIS[1::2], SCORES[1::2]),
    "expanded": (FEATURES[:1, :1].expand_as(FEATURES), ROIS, SCORES),
}


@pytest.fixture(scope="module")
def pool_package(tmp_path_factory):
    with inductor_detops.enable():
        return build_package(pool_program(), tmp_path_factory.mktemp("package") / "pool.pt2")


@pytest.fixture(scope="module")
def outcomes(pool_package):
    # The refused calls come first, so the others show that the process and the package live on.
    return run_package(pool_package, {**{name: args for name, (args, _) in REFUSED.items()}, **ACCEPTED})


def test_a_package_holds_our_kernels(pool_package):
    assert kernels_in(pool_package) == {"nms", "roi_align"}


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_package_agrees_with_eager_on_any_count_and_layout(outcomes, name):
    assert_matches(outcomes[name], PoolSurvivors()(*ACCEPTED[name]), str(outcomes[name]))


@pytest.mark.parametrize("name", REFUSED)
def test_a_package_refuses_bad_input(outcomes, name):
    assert re.search(REFUSED[name][1], outcomes[name]), outcomes[name]


@pytest.mark.slow
def test_no_option_drops_the_checks(enabled, tmp_path):
    with torch._inductor.config.patch({"aot_inductor.allow_stack_allocation": True}):
        package = build_package(pool_program(), tmp_path / "pool.pt2")
        with (
            torch._inductor.config.patch({"aot_inductor.use_minimal_arrayref_interface": True}),
            pytest.raises(Exception, match="and so cannot check them"),
        ):
            build_package(pool_program(), tmp_path / "minimal.pt2")
    outcomes = run_package(package, {**{name: args for name, (args, _) in REFUSED.items()}, **ACCEPTED})
    for name, (_, message) in REFUSED.items():
        assert re.search(message, outcomes[name]), outcomes[name]
    for name, args in ACCEPTED.items():
        assert_matches(outcomes[name], PoolSurvivors()(*args), str(outcomes[name]))


def test_building_a_package_needs_enable(tmp_path):
    with inductor_detops.enable():
        program = pool_program()
    with pytest.raises(RuntimeError, match=r"calls detops::batched_nms, but .* Call inductor_detops.enable\(\)"):
        build_package(program, tmp_path / "pool.pt2")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_mask_rcnn_from_stock_export(enabled, tmp_path):
    model, size = detectors.small_mask_rcnn(box_score_thresh=0.25), (200, 300)
    package = build_package(torch.export.export(model, ([photograph("coffee", size)],)), tmp_path / "model.pt2")
    assert kernels_in(package) >= {"convolution", "nms", "paste_masks", "roi_align"}
    calls = pictures_for(model, size) | {"one": ([faded_to_one_detection(model, photograph("astronaut", size))],)}
    outcomes = run_package(package, {"other size": ([photograph("coffee", size[::-1])],), **calls})
    assert_as_eager(model, calls, outcomes)
    assert "has size 300 in dimension 1, but 200 was expected" in outcomes["other size"]


@pytest.mark.slow
def test_mask_rcnn_for_any_size(enabled, tmp_path):
    model, image = detectors.small_mask_rcnn(box_score_thresh=0.25), photograph("coffee", (200, 300))
    package = build_package(inductor_detops.export(model, [image]), tmp_path / "model.pt2")
    assert kernels_in(package) >= {"convolution", "nms", "paste_masks", "roi_align"}
    refused = {
        "two images": ([image, image], "expected inputs vector size to be 1, but got 2"),
        "bytes": ([(image * 255).byte()], "another dtype than torch.float32"),
        "grey": ([image[:1]], "size 1 in dimension 0, but 3 was expected"),
        "batch": ([image[None]], "4 dimensions, but 3 were expected"),
        "empty": ([image[:, :0]], "size 0 in dimension 1, but 3 to 32768 was expected"),
        "huge": ([torch.rand(3, 200, 32769)], "size 32769 in dimension 2, but 3 to 32768 was expected"),
        "thin": ([torch.rand(3, 3, 2000)], "An image is too thin"),
    }
    calls = pictures_for(model, (200, 300), (333, 222))
    calls["one cell high"] = ([photograph("coffee", (40, 600))],)
    odd = {name: (images,) for name, (images, _) in refused.items()} | {"nan": ([image * math.nan],)}
    outcomes = run_package(package, odd | calls)
    assert_as_eager(model, calls, outcomes)
    for name, (_, message) in refused.items():
        assert message in outcomes[name], outcomes[name]
    assert len(outcomes["nan"][0]["boxes"]) == len(model([image * math.nan])[0]["boxes"]) == 0
