"""Pictures on which a model finds many, one and no objects, and the checks that every library's tests share."""

import contextlib
import warnings

import torch

import inductor_detops
from inductor_detops.integrations.entries import as_detector
from inductor_detops.zoo.agreement import compare_detections
from inductor_detops.zoo.pictures import drawn_picture
from tests.compiling import graphs_at_most, run_python

SIZES = [(96, 128), (96, 150), (140, 96), (64, 64), (131, 77)]


def pictures(sizes=SIZES):
    return [drawn_picture(*size, seed=index) for index, size in enumerate(sizes)]


def assert_agree(expected, actual, crops_masks=False):
    """Returns how many there are."""
    agreement = compare_detections(expected, actual, crops_masks=crops_masks)
    assert agreement.agrees, str(agreement)
    return agreement.expected


@contextlib.contextmanager
def shifted(biases, by):
    """In place, so the graph stays the same."""
    before = [bias.clone() for bias in biases]
    with torch.inference_mode():
        for bias in biases:
            bias += by
    try:
        yield
    finally:
        with torch.inference_mode():
            for bias, value in zip(biases, before, strict=True):
                bias.copy_(value)


def shift_that_leaves_one(biases, count):
    low, high = -20.0, 0.0
    for _ in range(30):
        with shifted(biases, middle := (low + high) / 2):
            found = count()
        if found == 1:
            return middle
        low, high = (low, middle) if found else (middle, high)
    raise AssertionError("No shift of the scores leaves one detection.")


@contextlib.contextmanager
def with_every_stand_in():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "inductor_detops")
        yield


def check_one_graph(eager, compiled, images, biases, crops_masks=False):
    """Both take an image and give its detections. ``biases()`` are those of the scores of every class."""
    with with_every_stand_in(), graphs_at_most(1):
        counts = [assert_agree(eager(image), compiled(image), crops_masks) for image in images]
        assert max(counts) > 4, counts
        image = images[counts.index(max(counts))]
        for by, wanted in (shift_that_leaves_one(biases(), lambda: len(eager(image)["boxes"])), 1), (-40, 0):
            with shifted(biases(), by):
                assert assert_agree(eager(image), compiled(image), crops_masks) == wanted


def check_package(model, example, images, folder, **options):
    """It runs in a process that can import neither this package, nor torchvision, nor the model's library."""
    with with_every_stand_in():
        program = inductor_detops.export(model, [example], **options)
    with inductor_detops.enable():
        torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    torch.save(images, folder / "images.pt")
    script = """
        import sys
        for name in "inductor_detops", "torchvision", "detectron2", "ultralytics", "transformers":
            sys.modules[name] = None
        import torch
        model = torch._inductor.aoti_load_package("model.pt2")
        torch.save([model([image])[0] for image in torch.load("images.pt")], "found.pt")
    """
    run_python(script, cwd=folder)
    detector, found = as_detector(model), torch.load(folder / "found.pt")
    counts = [assert_agree(detector([image])[0], each) for image, each in zip(images, found, strict=True)]
    assert max(counts) > 1, counts
