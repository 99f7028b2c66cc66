import functools
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from pycocotools import mask

import inductor_detops
from inductor_detops.cli.evaluation import bar, candidates
from inductor_detops.cli.evaluation.annotations import read_annotations
from inductor_detops.integrations.entries import Resize
from tests.cli.painted import COLOURS, Choosy, NanForBlue, Shifted, Slabs, WorseInBf16, by_pycocotools, paint
from tests.cli.test_main import Terminal

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # pycocotools' own

SLABS = "tests.cli.painted:Slabs"
FROM_0 = "--labels", "from-0"


def figures(out):
    """Each row's AP50 and mAPs, by its name."""
    rows = (line.partition("  ") for line in out.partition("first call\n")[2].splitlines())
    return {name: re.findall(r"(?<![+-])\d\.\d{4}", rest) for name, _, rest in rows}


def command(annotations, *options, model=SLABS, encoding="utf-8"):
    Path("set/coco.json").write_text(json.dumps(annotations, ensure_ascii=False), encoding)
    return "eval", model, "--annotations", "set/coco.json", *options


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(candidates, "compile", lambda model, **_: model)


@pytest.fixture
def annotations():
    return paint("set")


@pytest.fixture
def expected(annotations):
    found = by_pycocotools(Slabs(), "set", annotations, (1, 2, 3))
    assert all(0.1 < float(figure) < 0.95 for figure in found)
    return found


@pytest.fixture
def loaded_with(monkeypatch):
    """Gives the user's model what a library's has."""
    load = candidates.own_detector
    return lambda **fields: monkeypatch.setattr(candidates, "own_detector", lambda *a: replace(load(*a), **fields))


def test_it_gives_pycocotools_figures_from_one_graph(detops, annotations, expected, monkeypatch):
    monkeypatch.setattr(candidates, "compile", functools.partial(inductor_detops.compile, backend="eager"))
    graphs = candidates.graphs_compiled()
    done = detops(*command(annotations, *FROM_0, "--max-drop", 0))
    assert (done.status, figures(done.out)) == (0, {"eager": expected, "compiled": expected})
    assert candidates.graphs_compiled() == graphs + 1
    assert "8 in " in done.out and "21 objects" in done.out and "0 is 'red' (id 1), 1 is 'green' (id 2)" in done.out
    assert re.search(r"compiled .*\(\+0\.0000\) +[\d.]+ [mu]s \(\d+\.\d\dx\) +[\d.]+ m?s\n", done.out)


def test_a_call_that_compiles_is_timed_apart(monkeypatch):
    clock, graphs, costs = [0], [0], iter([(50, 1), (2, 0), (30, 1), (3, 0)])

    def model(images):
        seconds, new = next(costs)
        clock[0], graphs[0] = clock[0] + seconds, graphs[0] + new
        return Slabs()(images)

    monkeypatch.setattr(candidates.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(candidates, "graphs_compiled", lambda: graphs[0])
    candidate = candidates.Candidate("compiled", candidates.Detector(model, ""))
    for _ in range(3):
        candidate.detect(torch.ones(3, 4, 4), Path())
    assert (candidate.start, candidate.seconds) == (80, 5)


def test_a_loss_in_bf16_shows_and_can_fail_the_command(detops, annotations, expected):
    worse = by_pycocotools(torch.autocast("cpu")(WorseInBf16()), "set", annotations, (1, 2, 3))
    argv = command(annotations, *FROM_0, "--bf16", model="tests.cli.painted:WorseInBf16")
    done = detops(*argv)
    assert (done.status, figures(done.out)) == (0, {"eager": expected, "compiled bf16": worse})
    drop = float(expected[1]) - float(worse[1])
    assert detops(*argv, "--max-drop", drop + 0.001).status == 0
    done = detops(*argv, "--max-drop", drop - 0.001)
    assert done.status == 1 and re.search(r"compiled bf16 loses 0\.\d+ of box mAP", done.err)


def test_exported_files_beside_eager_or_alone(detops, refused, annotations, expected):
    torch.export.save(inductor_detops.export(Shifted().eval(), [torch.rand(3, 9, 8)]), "shifted.pt2")
    worse = by_pycocotools(Shifted(), "set", annotations, (1, 2, 3))
    done = detops(*command(annotations, *FROM_0, "--exported", "shifted.pt2"))
    assert figures(done.out) == {"eager": expected, "shifted.pt2": worse} and worse != expected
    alone = command(annotations, *FROM_0, model="shifted.pt2")
    assert figures(detops(*alone).out) == {"shifted.pt2": worse}
    assert "pass shifted.pt2 as --exported" in refused(*alone, "--bf16")
    assert "--max-drop needs something to compare" in refused(*alone, "--max-drop", 0.01)


def test_a_file_that_takes_thresholds_gets_those_of_the_model_beside_it(detops, annotations, expected):
    program = inductor_detops.export(Choosy().eval(), [torch.rand(3, 9, 8)], thresholds=True)
    program.example_inputs = None  # As a package or an ONNX file from Python, it does not know its model's.
    torch.export.save(program, "choosy.pt2")
    fewer = by_pycocotools(Choosy(), "set", annotations, (1, 2, 3))
    done = detops(*command(annotations, *FROM_0, "--exported", "choosy.pt2", model="tests.cli.painted:Choosy"))
    assert figures(done.out) == {"eager": fewer, "choosy.pt2": fewer} and fewer != expected
    assert "choosy.pt2 runs with score_threshold 0.8, iou_threshold 0.5, max_detections 2" in done.out
    done = detops(*command(annotations, *FROM_0, "--exported", "choosy.pt2"))
    assert figures(done.out)["choosy.pt2"] == expected and "choosy.pt2 runs with score_threshold 0.05" in done.out


def test_a_models_other_outputs(detops, annotations, expected):
    done = detops(*command(annotations, *FROM_0, model="tests.cli.painted:WithOtherOutputs"))
    assert figures(done.out)["eager"] == expected[:3] and "scored without their angles" in done.out
    done = detops(*command(annotations, *FROM_0, model="tests.cli.painted:MasksIfUpright"))
    assert done.status == 2 and "eager gives masks for set/0.png, but none for set/1.png" in done.err


def test_a_model_that_is_given_scaled_pictures_is_scored_in_the_originals(detops, annotations, expected, loaded_with):
    class Thrice(Resize):
        def __call__(self, image):
            return image.repeat_interleave(3, 1).repeat_interleave(2, 2)

    loaded_with(resize=Thrice(1, 1, True))
    assert figures(detops(*command(annotations, *FROM_0)).out)["eager"] == expected


def without(*keys):
    return lambda stored: [record.pop(key) for record in stored["annotations"] for key in keys]


def each_object(change):
    return lambda stored: [record.update(change(record)) for record in stored["annotations"]]


def each_image(change):
    return lambda stored: [record.update(change(record)) for record in stored["images"]]


def named_images(stored):
    each_image(lambda image: {"id": f"frame{image['id']}"})(stored)
    each_object(lambda record: {"image_id": f"frame{record['image_id']}"})(stored)


def as_run_lengths(compressed):
    def change(stored):
        for record in stored["annotations"]:
            size = [stored["images"][record["image_id"] - 1][side] for side in ("height", "width")]
            (runs,) = mask.frPyObjects(record["segmentation"], *size)
            edges = np.flatnonzero(np.diff(mask.decode(runs).flatten("F"), prepend=0, append=2))
            counts = runs["counts"].decode() if compressed else np.diff(edges, prepend=0).tolist()
            record["segmentation"] = {"size": size, "counts": counts}

    return change


SAVED = {
    "no area, iscrowd, count or id": without("area", "iscrowd", "num_keypoints", "id"),
    "no info": lambda stored: stored.pop("info"),
    "no boxes": without("bbox"),
    "nulls": each_object(lambda _: {"area": None, "iscrowd": None}),
    "every id 0, and area 0": each_object(lambda _: {"id": 0, "area": 0, "iscrowd": False}),
    "numbers as text": each_object(lambda r: {"bbox": [*map(str, r["bbox"])], "image_id": str(r["image_id"])}),
    "a bare polygon": each_object(lambda r: {"segmentation": r["segmentation"][0]}),
    "a stray click": each_object(lambda r: {"segmentation": [[1, 1, 50, 50], *r["segmentation"]]}),
    "run lengths": as_run_lengths(False),
    "compressed run lengths": as_run_lengths(True),
    "names for ids": named_images,
    "another machine's paths": each_image(lambda image: {"file_name": f"D:\\data\\{image['file_name']}"}),
    "in another order": lambda stored: [stored[key].reverse() for key in ("images", "categories")],
}


@pytest.mark.parametrize("change", SAVED)
def test_annotations_as_tools_save_them(detops, annotations, expected, change):
    SAVED[change](annotations)
    assert figures(detops(*command(annotations, *FROM_0)).out)["eager"] == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(detops, annotations, expected, encoding):
    assert figures(detops(*command(annotations, *FROM_0, encoding=encoding)).out)["eager"] == expected


@pytest.mark.parametrize("place", [None, float("nan")])
def test_a_keypoint_that_is_not_labelled_needs_no_place(detops, annotations, expected, place):
    each_object(lambda r: {"keypoints": [0, 0, 0] * 9 + r["keypoints"][27:], "num_keypoints": 8})(annotations)
    with_eight = by_pycocotools(Slabs(), "set", annotations, (1, 2, 3))
    each_object(lambda r: {"keypoints": [place, place, 0] * 9 + r["keypoints"][27:]})(annotations)
    assert figures(detops(*command(annotations, *FROM_0)).out)["eager"] == with_eight != expected


def test_a_crowd_is_not_a_miss(detops, annotations, expected):
    annotations["annotations"][4]["iscrowd"] = 1
    with_a_crowd = by_pycocotools(Slabs(), "set", annotations, (1, 2, 3))
    assert figures(detops(*command(annotations, *FROM_0)).out)["eager"] == with_a_crowd != expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop("categories"), "it has no list 'categories'"),
        (lambda stored: stored["images"][2].pop("width"), "images[2] lacks 'width'"),
        (lambda stored: stored["images"][2].update(id=1), "in images[2], id is 1, which an earlier one has too"),
        (lambda stored: stored["annotations"].clear(), "have no object to find"),
        (each_object(lambda _: {"iscrowd": 1}), "no object to find, since COCO scores none whose iscrowd is 1"),
        (each_object(lambda _: {"category_id": 0}), "in annotations[0], category_id is 0, which no category has"),
        (each_object(lambda _: {"image_id": 99}), "image_id is 99, which no image has"),
        (each_object(lambda _: {"bbox": [9, 9, -3, 4]}), "bbox is [9, 9, -3, 4], but must be x, y, width and height"),
        (each_object(lambda _: {"bbox": [9, "1,5", 3, 4]}), 'a value of bbox is "1,5", but must be a number'),
        (each_object(lambda _: {"segmentation": [[0, 0, 1e12, 0, 5, 5]]}), "must be pairs of x and y in pixels"),
        (each_object(lambda _: {"segmentation": {"size": [56, 72], "counts": [4032]}}), "size is [56, 72], but"),
        (each_object(lambda _: {"segmentation": {"size": [72, 56], "counts": "oo"}}), "do not add up to the 4032"),
    ],
)
def test_a_faulty_file_gets_one_line_with_the_place(refused, annotations, change, message):
    change(annotations)
    assert message in refused(*command(annotations, *FROM_0))


def test_other_bad_input(refused, annotations, monkeypatch):
    Path("labels.txt").write_text("0 0.5 0.5 0.2 0.2")
    assert "cannot read labels.txt: it is not JSON" in refused("eval", SLABS, "--annotations", "labels.txt")
    assert "is not utf-8; save it as UTF-8" in refused(*command("ü", encoding="cp1252"))
    assert "cannot read gone.json: No such file" in refused("eval", SLABS, "--annotations", "gone.json")
    assert "unknown model 'yolo'" in refused(*command(annotations, model="yolo"))
    assert "would mean nothing (the COCO weights could not" in refused(*command(annotations, model="ssd300_vgg16"))
    monkeypatch.setitem(sys.modules, "faster_coco_eval", None)
    assert "pip install 'inductor-detops[eval]'" in refused(*command(annotations))


def test_a_missing_picture_is_named_before_the_model_is_loaded(refused, annotations):
    Path("set/6.png").unlink()
    argv = command(annotations, model="no_such_module:build")
    assert refused(*argv) == "detops: 1 of 8 pictures cannot be found: set/6.png"
    assert refused(*argv, "--images", "elsewhere").endswith("and 3 more; pass their folder as --images")


def test_a_damaged_or_resized_picture_is_named_before_the_model_runs(refused, annotations):
    argv = command(annotations, *FROM_0, model="tests.cli.own:Classifier")
    Image.open("set/5.png").resize((40, 30)).save("set/5.png")
    assert "set/5.png is 40x30 pixels, but its annotation says 80x60" in refused(*argv)
    Path("set/4.png").write_bytes(Path("set/4.png").read_bytes()[:80])
    assert "cannot read set/4.png" in refused(*argv)


def tag(orientation, transpose=None):
    exif, picture = Image.Exif(), Image.open("set/3.png")
    exif[ExifTags.Base.Orientation] = orientation
    (picture.copy() if transpose is None else picture.transpose(transpose)).save("set/3.png", exif=exif)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_objects_that_were_drawn_on_the_stored_pixels(detops, refused, annotations, expected, orientation):
    tag(orientation)
    argv = command(annotations, *FROM_0)
    assert f"set/3.png has EXIF orientation {orientation}; pass --exif apply if" in refused(*argv)
    assert figures(detops(*argv, "--exif", "ignore").out)["eager"] == expected


def test_objects_that_were_drawn_on_the_upright_picture(detops, refused, annotations, expected):
    tag(6, Image.Transpose.ROTATE_90)
    argv = command(annotations, *FROM_0)
    assert figures(detops(*argv).out)["eager"] == expected
    assert "is 60x80 pixels with --exif ignore, but its annotation says 80x60" in refused(*argv, "--exif", "ignore")
    tag(3, Image.Transpose.ROTATE_90)
    assert figures(detops(*argv, "--exif", "apply").out)["eager"] == expected


@pytest.mark.parametrize(
    ("ids", "rule"),
    [((0, 1, 2), "ids"), ((3, 17, 90), "from-0"), ((17, 90, 3), "0=17, 1=90,2=3"), ((9, 0, 4), "names")],
)
def test_labels_reach_their_categories(detops, expected, loaded_with, ids, rule):
    loaded_with(categories=[name.title() for name in COLOURS])
    annotations = paint("set", ids)
    annotations["categories"] += [{"id": 100, "name": "red"}] * (rule == "names")
    done = detops(*command(annotations, "--labels", rule))
    assert (done.status, figures(done.out)["eager"]) == (0, expected)


def test_labels_are_never_guessed(refused, annotations, loaded_with):
    assert "does not name its classes, so say how its labels give" in refused(*command(annotations))
    assert "--labels names the id 4, which no category has" in refused(*command(annotations, "--labels", "0=4"))
    loaded_with(categories=["red", "lime", "blue"])
    assert "the model has no class called 'green'" in refused(*command(annotations))


def test_a_wrong_rule_for_the_labels_is_noticed(detops, annotations, expected):
    done = detops(*command(annotations, "--labels", "from-1"))
    assert done.status == 1 and f"box mAP of {expected[1]} with --labels from-0" in done.err
    assert "8 of 24 detections are left out" in done.out


def test_a_model_that_finds_nothing_passes_no_check(detops, annotations):
    each_object(lambda _: {"bbox": [0.1, 0.1, 0.2, 0.2]})(annotations)
    done = detops(*command(annotations, *FROM_0, "--max-drop", 0.01))
    assert done.status == 1 and "eager finds none of the objects" in done.err


def test_detections_that_are_not_finite_are_counted_and_left_out(detops, annotations):
    def red_and_green(images):
        return [{key: value[:2] for key, value in NanForBlue()(images)[0].items()}]

    done = detops(*command(annotations, *FROM_0, model="tests.cli.painted:NanForBlue"))
    assert figures(done.out)["eager"] == by_pycocotools(red_and_green, "set", annotations, (1, 2, 3))
    assert "eager gave 8 detections with a NaN" in done.out


def test_what_the_annotations_lack_is_not_scored(detops, annotations, expected):
    annotations["annotations"][3]["segmentation"] = []
    without("keypoints")(annotations)
    done = detops(*command(annotations, *FROM_0))
    assert figures(done.out)["eager"] == expected[:2]
    assert "masks are not scored: 1 of 21 objects have no segmentation" in done.out
    assert "keypoints are not scored: no object has any" in done.out


def test_sigmas_and_limit(detops, annotations):
    argv = command(annotations, *FROM_0, "--limit", 3)
    assert "pass --sigmas with a spread for each of the 17" in detops(*argv, "--sigmas", "0.1,0.1").out
    annotations["images"][3:], annotations["annotations"][9:] = [], []
    three = by_pycocotools(Slabs(), "set", annotations, (1, 2, 3), sigmas=[0.2] * 17)
    assert figures(detops(*argv, "--sigmas", 0.2).out)["eager"] == three


def test_compressed_run_lengths_are_read_as_pycocotools_writes_them():
    plane = np.asfortranarray(np.random.default_rng(0).random((300, 200)) < np.linspace(-0.1, 1.1, 200) ** 9, np.uint8)
    runs = {"size": [300, 200], "counts": mask.encode(plane)["counts"].decode()}
    stored = {"images": [{"id": 0, "file_name": "a", "height": 300, "width": 200}], "categories": [{"id": 0}]}
    stored["annotations"] = [{"image_id": 0, "category_id": 0, "segmentation": runs}]
    Path("a.json").write_text(json.dumps(stored))
    (found,) = read_annotations(Path("a.json")).objects
    assert np.array_equal(mask.decode(found["segmentation"]), plane) and found["area"] == plane.sum()


@pytest.mark.parametrize("has_rich", [True, False])
def test_the_bar_counts_with_or_without_rich(monkeypatch, has_rich):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(bar, "_SECONDS_BETWEEN_LINES", 0)
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    with bar.counted("abc", "Detecting") as items:
        assert list(items) == ["a", "b", "c"]
    assert ("3/3" if has_rich else "Detecting: 3 of 3") in terminal.getvalue()
