"""Files that the release saved still open, and give what they gave then."""

import io
import json
import re
import runpy
import sys
import zipfile

import pytest
import torch
from PIL import ImageDraw

import inductor_detops.ops  # defines the ops that a program names
from inductor_detops.cli import main
from tests.released.stored import DATA, PICTURES, TOLERANCES, assert_same, picture, recorded, unpacked


@pytest.fixture(autouse=True)
def empty_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "last_op"), [("mask_rcnn.pt2", "paste_masks"), ("keypoint_rcnn.pt2", "heatmap_peaks")]
)
def test_a_program_finds_what_it_found_enabled_or_not(name, last_op):
    program = torch.export.load(io.BytesIO(unpacked(name)))
    named = {str(node.target) for node in program.graph.nodes}
    assert {f"detops.{op}.default" for op in ("batched_nms", "multiscale_roi_align", last_op)} <= named
    model = program.module()
    for picture_name in PICTURES:
        images, expected = [picture(picture_name)], recorded(name, picture_name)
        with torch.no_grad():
            assert_same(*model(images), expected)
            with inductor_detops.enable():
                assert_same(*model(images), expected)


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """``detops run`` on a stored file. Gives what it printed, and the texts that it drew."""
    texts, draw = [], ImageDraw.ImageDraw.text

    def record(pen, position, text, *args, **kwargs):
        texts.append(text)
        return draw(pen, position, text, *args, **kwargs)

    def run(name, *options):
        (tmp_path / name).write_bytes(unpacked(name))
        assert main(["run", *(str(DATA / f"{each}.png") for each in PICTURES), "--model", name, *options]) == 0
        return capsys.readouterr().out, texts

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return run


def assert_captions(texts, name, classes):
    """A caption is a class and a score of two decimals."""
    drawn = sorted((found[1], float(found[2])) for text in texts if (found := re.fullmatch(r"(.+): (\d\.\d\d)", text)))
    expected = sorted(
        (classes[label], score)
        for found in (recorded(name, each) for each in PICTURES)
        for label, score in zip(found["labels"].tolist(), found["scores"].tolist(), strict=True)
    )
    assert len(expected) > 0
    assert drawn == [(label, pytest.approx(score, abs=0.005 + TOLERANCES["scores"])) for label, score in expected]


@pytest.mark.slow
def test_a_portable_programs_label_gives_its_title_and_warns_of_untrained_weights(run):
    printed, texts = run("labelled.pt2")
    assert "maskrcnn_resnet50_fpn with seeded, untrained weights" in printed
    assert sum("Untrained" in text for text in texts) == len(PICTURES)
    assert_captions(texts, "labelled.pt2", {1: "class 1", 2: "class 2"})


def test_an_onnx_models_label_gives_its_title_and_class_names(run):
    printed, texts = run("labelled.onnx", "--min-score", "0")
    assert "maskrcnn_resnet50_fpn with torchvision's COCO weights" in printed
    assert not any("Untrained" in text for text in texts)
    assert_captions(texts, "labelled.onnx", {1: "person", 2: "bicycle"})


@pytest.fixture
def explain(tmp_path, capsys):
    """``detops explain`` against the stored baseline. Gives its status, its report and the new breaks' lines."""

    def explain(source):
        (tmp_path / "breaking.py").write_text(source)
        status = main(["explain", "breaking.py:build", "--no-measure", "--json", "--baseline", f"{DATA}/breaks.json"])
        printed = capsys.readouterr()
        return status, json.loads(printed.out), [line for line in printed.err.splitlines() if "new break" in line]

    return explain


def keys_in(data, path=""):
    if isinstance(data, list):
        return {key for item in data for key in keys_in(item, path)}
    items = data.items() if isinstance(data, dict) else ()
    return {path, *(key for name, value in items for key in keys_in(value, f"{path}.{name}"))}


def test_a_baseline_passes_the_unchanged_function(explain):
    stored = json.loads((DATA / "breaks.json").read_text())
    status, report, new = explain((DATA / "breaking.py.txt").read_text())
    assert (status, new, report["schema"]) == (0, [], 1)
    assert sorted(entry["line"] for entry in report["breaks"]) == [entry["line"] for entry in stored["breaks"]]
    assert keys_in(stored) <= keys_in(report)


def test_a_baseline_flags_a_new_break_and_not_those_that_it_moved(explain):
    source = (DATA / "breaking.py.txt").read_text().replace("    print(", '    print("added")\n    print(')
    status, report, new = explain(source)
    assert (status, len(report["breaks"]), len(new)) == (1, 3, 1)
    assert 'print("added")' in new[0]


@pytest.mark.filterwarnings("ignore:'benchmarks.tables' found in sys.modules")
def test_a_benchmarks_json_gives_the_figures_that_it_gave(monkeypatch, capsys):
    def cells(text):
        header, _, row = ([cell.strip() for cell in line.split("|")] for line in text.splitlines()[:3])
        return set(zip(header, row, strict=True))

    monkeypatch.setattr(sys, "argv", ["tables", str(DATA / "benchmark.json")])
    runpy.run_module("benchmarks.tables", run_name="__main__")
    assert cells((DATA / "benchmark.txt").read_text(encoding="utf-8")) <= cells(capsys.readouterr().out)


def test_no_file_names_a_folder_of_the_machine_that_made_it():
    def contents(name, content):
        if content.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                for inner in archive.namelist():
                    yield from contents(f"{name}/{inner}", inner.encode())
                    yield from contents(f"{name}/{inner}", archive.read(inner))
        else:
            yield name, content

    files = {path.name: unpacked(path.stem) if path.suffix == ".xz" else path.read_bytes() for path in DATA.iterdir()}
    folder = re.compile(rb"/(tmp|work|root|home|usr|opt)/|site-packages")
    assert not [name for file in files.items() for name, content in contents(*file) if folder.search(content)]
