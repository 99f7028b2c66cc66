"""A smaller batch runs in the graph of a larger one, unless somebody could tell."""

import pytest
import torch
from torch import nn
from torchvision import tv_tensors

import inductor_detops
from tests import detectors
from tests.compiling import graphs_at_most
from tests.detectors import assert_same_detections, photograph

slow = pytest.mark.slow
NAMES = "astronaut", "chelsea", "coffee", "rocket"
IMAGES = [photograph(name, (96, 120)) for name in NAMES]


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Counting:
    """A backend."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph.forward


def check(compiled, model, images):
    expected = model(images)
    assert all(len(found["boxes"]) for found in expected)
    assert_same_detections(compiled(images), expected)


def test_a_length_gets_its_own_graph_only_if_it_goes_on_coming():
    model, backend = detectors.small_ssd(), Counting()
    compiled = inductor_detops.compile(model, backend=backend)
    for images in IMAGES[:3], IMAGES[1:], IMAGES[:2], IMAGES[3:], IMAGES[:3], IMAGES[:1], IMAGES[1:2], IMAGES[2:3]:
        check(compiled, model, images)
    assert backend.graphs == 1
    check(compiled, model, IMAGES[:1])
    assert backend.graphs == 2


@slow
@pytest.mark.parametrize(
    ("family", "backend"), [("mask_rcnn", "eager"), ("fcos", "eager"), ("retinanet", "inductor")], ids=str
)
def test_stock_compile_while_enabled_on_mixed_sizes(enabled, family, backend):
    model = getattr(detectors, f"small_{family}")()
    images = [photograph(name, size) for name, size in zip(NAMES, detectors.SIZES, strict=False)]
    compiled = torch.compile(model, backend=backend, dynamic=True)
    with graphs_at_most(1):
        for batch in images[:3], images[1:], images[2:], images[:1]:
            check(compiled, model, batch)


@slow
@pytest.mark.parametrize("make", [tuple, torch.stack, lambda images: list(map(tv_tensors.Image, images))])
def test_other_containers(make):
    model = detectors.small_ssd()
    compiled = inductor_detops.compile(model, backend="eager")
    with graphs_at_most(1):
        check(compiled, model, make(IMAGES[:2]))
        check(compiled, model, make(IMAGES[2:3]))


class Own(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function, self.seen = layer, function, []
        self.register_buffer("total", torch.zeros(()))
        self.eval()

    def forward(self, batch):
        return self.layer(self.function(self, batch))


def note(own, batch):
    own.seen.append(len(batch))
    return batch


def count(own, batch):
    own.total += len(batch)
    return batch


def with_own(function):
    model = detectors.small_ssd()
    model.backbone.first = Own(model.backbone.first, function)
    return model, model.backbone.first


@slow
def test_own_code_that_treats_each_image_alone():
    model, _ = with_own(lambda _, batch: torch.cat(torch.relu(batch + 1).chunk(3, 1), dim=1) - 1)
    compiled = inductor_detops.compile(model, backend="eager")
    with graphs_at_most(1):
        check(compiled, model, IMAGES[:2])
        check(compiled, model, IMAGES[2:3])


@slow
def test_own_code_that_mixes_images_sees_no_repeats(caplog):
    model, _ = with_own(lambda _, batch: batch - batch.mean(0))
    compiled = inductor_detops.compile(model, backend="eager")
    with caplog.at_level("INFO", "inductor_detops.integrations"):
        check(compiled, model, IMAGES[:3])
        check(compiled, model, IMAGES[:2])
    assert f"since mean in {__file__} might mix the images" in caplog.text


@slow
@pytest.mark.parametrize("function", [note, count, torch.compiler.disable(note)], ids=["list", "buffer", "break"])
def test_side_effects_see_no_repeats(function):
    model, own = with_own(function)
    compiled = inductor_detops.compile(model, backend="eager")
    assert [len(compiled(IMAGES[:length])) for length in (2, 1)] == [2, 1]
    assert sum(own.seen) + own.total == 3


@slow
def test_a_later_hook_sees_no_repeats():
    model, seen = detectors.small_ssd(), []
    compiled = inductor_detops.compile(model, backend="eager")
    compiled(IMAGES[:2])
    model.backbone.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    compiled(IMAGES[:1])
    assert seen == [1]


@slow
def test_losses_see_no_repeats():
    model = detectors.small_retinanet()
    compiled = inductor_detops.compile(model, backend="eager")
    compiled(IMAGES[:3])
    targets = [detectors.random_target(image, 3, seed) for seed, image in enumerate(IMAGES[:2])]
    torch.testing.assert_close(compiled.train()(IMAGES[:2], targets), model(IMAGES[:2], targets))


@slow
@pytest.mark.parametrize("function", [lambda _, batch: batch / len(batch), lambda _, batch: batch * batch.shape[0]])
def test_own_code_that_counts_the_images_sees_no_repeats(function):
    model, _ = with_own(function)
    compiled = inductor_detops.compile(model, backend="eager")
    check(compiled, model, IMAGES[:3])
    check(compiled, model, IMAGES[:2])


@slow
@pytest.mark.parametrize("later", [lambda _, batch: batch - batch.mean(0), note], ids=["mixing", "side effect"])
def test_a_model_that_changed_after_the_longer_batch_sees_no_repeats(later):
    model, own = with_own(lambda _, batch: batch)
    compiled = inductor_detops.compile(model, backend="eager")
    compiled(IMAGES[:3])
    own.function = later
    check(compiled, model, IMAGES[:2])
    assert 3 not in own.seen


@slow
def test_any_norm_by_the_batch_sees_no_repeats():
    model = detectors.small_ssd()
    norm = nn.BatchNorm3d(1, track_running_stats=False)
    model.backbone.first = nn.Sequential(nn.Unflatten(1, (1, 3)), norm, nn.Flatten(1, 2), model.backbone.first).eval()
    compiled = inductor_detops.compile(model, backend="eager")
    check(compiled, model, IMAGES[:3])
    check(compiled, model, IMAGES[:2])


@slow
def test_results_in_another_form_are_not_cut():
    model = detectors.small_ssd()
    model.__class__ = type("WithLosses", (type(model),), {"eager_outputs": lambda _, *both: both})
    compiled = inductor_detops.compile(model, backend="eager")
    assert [len(compiled(IMAGES[:count])[1]) for count in (3, 2, 1)] == [3, 2, 1]
