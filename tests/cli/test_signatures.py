"""Files for batches, thresholds and bytes: written and checked by ``detops export``, and run by ``detops run``."""

import os
from pathlib import Path

import pytest
import torch
from torchvision.transforms.functional import to_pil_image

import inductor_detops
from inductor_detops.cli import label, saving
from inductor_detops.cli.calling import ExportedModel, as_bytes
from inductor_detops.cli.loading import load_exported
from tests.cli import own
from tests.detectors import assert_same_detections, photograph

slow = pytest.mark.slow
SIZES = {"astronaut": (40, 70), "coffee": (66, 31), "chelsea": (20, 20)}
IMAGES = [as_bytes(photograph(name, size)) / 255 for name, size in SIZES.items()]
IMAGES.insert(1, torch.zeros(3, 9, 80))


def assert_as_eager(loaded, model):
    expected = model(IMAGES)
    assert [len(found["boxes"]) >= 3 for found in expected] == [True, False, True, True]
    assert_same_detections(loaded(IMAGES), expected)


def test_a_file_for_a_batch_of_bytes_takes_any_list(detops):
    torch.save((model := own.Whole()).state_dict(), "w.pth")
    options = "--format portable --weights w.pth --max-images 1 --uint8 --out m.pt2"
    done = detops("export", "tests.cli.own:Whole", *options.split())
    assert done.status == 0 and "1 to 1 images and their sizes, in uint8" in done.out
    assert_same_detections(load_exported(Path("m.pt2")).model(IMAGES), [model([image])[0] for image in IMAGES])


@slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, "--max-images 2 --thresholds --uint8") for kind in ("portable", "onnx", "pt2")),
        ("portable", "--thresholds"),
        ("onnx", "--thresholds --uint8"),
        ("onnx", "--max-images 3"),
    ],
)
def test_from_export_to_run(detops, kind, options):
    done = detops("export", "tests.cli.own:Tunable", "--format", kind, "--out", "file", *options.split())
    assert done.status == 0, done.err
    assert ("with each threshold changed" in done.out) == ("--thresholds" in options)
    model = load_exported(Path("file")).model
    assert model.max_images == (int(options.split()[1]) if "--max-images" in options else 0)
    assert model.takes_bytes == ("--uint8" in options)
    assert_as_eager(model, own.Tunable())

    to_pil_image(IMAGES[0]).save("photo.png")
    done, count = detops("run", "photo.png", "--model", "file", "--min-score", 0), len(model(IMAGES)[0]["boxes"])
    assert done.status == 0 and f"with {count} of {count} detections" in done.out
    assert ("score_threshold 0.1, iou_threshold 0.7, max_detections 11" in done.out) == ("--thresholds" in options)


@slow
@pytest.mark.parametrize("kind", ["portable", "onnx", "pt2"])
def test_a_file_without_a_label_says_which_thresholds_it_gets(kind):
    model = own.Tunable().eval()
    program = inductor_detops.export(model, [as_bytes(IMAGES[0])], max_images=2, thresholds=True)
    saving.WRITERS[kind](program, label.Label(), path := Path("file.onnx" if kind == "onnx" else "file.pt2"))
    detector = load_exported(path)
    if kind != "portable":  # Only a program holds its example.
        model.score_thresh, model.nms_thresh, model.max_det = 0.05, 0.5, 100
    assert detector.title.endswith(f"iou_threshold {model.nms_thresh}, max_detections {model.max_det}")
    assert_as_eager(detector.model, model)


@slow
@pytest.mark.parametrize(
    ("model", "options", "call"),
    [
        ("WrongInABatch", "--max-images 2", "on a batch of 2"),
        ("WrongForOtherOverlaps", "--thresholds", "with score_threshold 0.1, iou_threshold 0.35, max_detections 11"),
    ],
)
def test_the_check_covers_what_the_file_may_vary_in(detops, model, options, call):
    done = detops("export", f"tests.cli.own:{model}", "--format", "portable", "--out", "m.pt2", *options.split())
    assert done.status == 1 and f"{call} the new file DIFFERS" in done.err and not os.listdir()


def test_bad_options_are_refused_before_exporting(detops, refused, capsys):
    command = "export", "tests.cli.own:Whole", "--format", "portable", "--out", "m.pt2"
    assert "its score_threshold was not found" in refused(*command, "--thresholds")
    for count in ("0", "-1", "two"):
        with pytest.raises(SystemExit, match="2"):
            detops(*command, "--max-images", count)
        assert "expected a whole number from 1" in capsys.readouterr().err


def test_only_what_was_padded_is_cut():
    def run(images, sizes):
        rows = {"masks": torch.ones(2, 1, *images.shape[2:]), "boxes": torch.ones(2, 4)}
        by_chance = {"keypoints": torch.ones(2, 5, 3), "codes": torch.ones(2, 1, 5, 3)}
        return {**rows, **by_chance, "image": torch.tensor([0, 0])}

    small, large = ExportedModel(run, max_images=2)([torch.zeros(3, 4, 3), torch.zeros(3, 5, 3)])
    assert [value.shape for value in small.values()] == [(2, 1, 4, 3), (2, 4), (2, 5, 3), (2, 1, 5, 3)]
    assert [len(value) for value in large.values()] == [0, 0, 0, 0]


def test_the_padding_of_a_padded_program_is_no_detection(detops):
    model = own.Tunable().eval()
    torch.export.save(inductor_detops.export(model, IMAGES[:1], padded=True), "padded.pt2")
    to_pil_image(IMAGES[0]).save("photo.png")
    count = len(model(IMAGES)[0]["boxes"])
    assert 0 < count < model.max_det
    assert f"with {count} of {count} det" in detops("run", "photo.png", "--model", "padded.pt2", "--min-score", 0).out
