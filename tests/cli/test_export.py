import importlib.util
import os
import re
import signal
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image

import inductor_detops
from inductor_detops.cli import label, loading, saving, weights
from inductor_detops.deploy import exporting
from inductor_detops.zoo import detectors
from inductor_detops.zoo.seeded import seed_weights
from tests.cli import own
from tests.cli.drawings import has_banner
from tests.compiling import run_python
from tests.deploy.emulated import on_x86
from tests.detectors import assert_same_detections
from tests.zoo.tiny import photograph, tiny_mask_rcnn

NAME, WHOLE = "maskrcnn_resnet50_fpn", "tests.cli.own:Whole"
PORTABLE = ("--format", "portable", "--out", "m.pt2")


@pytest.fixture
def older():
    """An earlier export, which has to survive, with nothing left beside it."""
    Path("m.pt2").write_bytes(b"older")
    yield
    assert os.listdir() == ["m.pt2"] and Path("m.pt2").read_bytes() == b"older"


@pytest.fixture
def no_exporting(monkeypatch):
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: pytest.fail("it was refused too late"))


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("portable", own.Grid),
        ("onnx", own.Grid),
        *(pytest.param(kind, tiny_mask_rcnn, marks=pytest.mark.slow) for kind in ("portable", "onnx", "pt2")),
    ],
)
def test_from_a_checkpoint_to_a_drawn_picture(detops, monkeypatch, kind, build):
    monkeypatch.setattr(detectors, "build_detector", lambda _, num_classes: build(num_classes).eval())
    model = seed_weights(build(num_classes=6), photograph())
    torch.save({"state_dict": {f"module.{key}": value for key, value in model.state_dict().items()}}, "w.pth")
    to_pil_image(photograph(110, 70)).save("photo.png")
    loaded, load = [], loading.load_exported
    monkeypatch.setattr(loading, "load_exported", lambda path: loaded.append(load(path)) or loaded[-1])

    done = detops("export", NAME, "--format", kind, "--weights", "w.pth", "--out", "new/folder/model")
    assert done.status == 0, done.err
    assert re.search(r"Exporting maskrcnn_resnet50_fpn \.\.\..*checking it against eager", done.err, re.DOTALL)
    assert "on a drawn picture (375x501)" in done.out and "agrees: 12 of 12 detections match" in done.out
    assert sorted(map(str, Path().rglob("*"))) == ["new", "new/folder", "new/folder/model", "photo.png", "w.pth"]
    assert not inductor_detops.is_enabled()

    done = detops("run", "photo.png", "--model", "new/folder/model", "--min-score", 0)
    assert done.status == 0 and f"of {NAME} with the weights in w.pth" in done.out
    assert "with 12 of 12 detections" in done.out and not has_banner("out/photo.detections.png")
    with torch.no_grad():
        assert_same_detections(loaded[-1].model([photograph()]), model([photograph()]))


@pytest.mark.slow
def test_only_a_package_needs_a_compiler(tmp_path):
    torch.save({"state_dict": torch.nn.ModuleDict({"model": own.Grid(6)}).state_dict()}, tmp_path / "w.ckpt")
    script = f"""
        from inductor_detops.cli import main
        command = ["export", "tests.cli.own:Grid", "--weights", "{tmp_path}/w.ckpt"]
        for kind in "onnx", "portable", "pt2":
            print("status", main([*command, "--format", kind, "--out", "{tmp_path}/" + kind]))
    """
    printed = run_python(script, env={**os.environ, "CXX": "no-such-compiler"})
    assert re.findall(r"status (\d)", printed) == ["0", "0", "2"]


def test_a_builder_gets_the_class_count_of_the_checkpoint():
    state = tiny_mask_rcnn(num_classes=7).state_dict()
    torch.save({"model": {f"_orig_mod.{key}": value for key, value in state.items()}}, "w.pth")
    model = weights.own_detector("tests.zoo.tiny:tiny_mask_rcnn", Path("w.pth")).model
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_a_callable_replaces_an_older_file_through_a_link(detops):
    Path("real.pt2").write_bytes(b"older")
    Path("real.pt2").chmod(0o640)
    Path("m.pt2").symlink_to("real.pt2")
    model = own.Whole()
    torch.save(model.state_dict(), "w.pth")
    assert detops("export", WHOLE, "--weights", "w.pth", *PORTABLE).status == 0
    assert Path("m.pt2").is_symlink() and Path("real.pt2").stat().st_mode & 0o777 == 0o640
    assert_same_detections(torch.export.load("real.pt2").module()([photograph()]), model([photograph()]))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("RightAtOneSize", "on a second picture the new file DIFFERS: 0 of 4"),
        ("Branching", "does not export"),
        ("ReadsAFile", "does not export.*classes.txt"),
    ],
)
def test_a_faulty_model_leaves_the_older_file(detops, older, model, cause):
    done = detops("export", f"tests.cli.own:{model}", *PORTABLE)
    assert (done.status, done.out) == (1, "")
    assert re.fullmatch(f"detops: .*{cause}.*; m.pt2 is as it was", done.err.splitlines()[-1])


@pytest.mark.parametrize(
    ("mishap", "status", "cause"),
    [("nothing", 1, "does not run on a second picture"), ("full disk", 2, "No space"), ("Ctrl-C", 130, "")],
)
def test_half_a_file_never_takes_its_place(detops, older, monkeypatch, mishap, status, cause):
    def write(program, label, path):
        path.write_bytes(b"PK half")
        if mishap != "nothing":
            raise KeyboardInterrupt if mishap == "Ctrl-C" else OSError(28, "No space left on device")

    monkeypatch.setattr(exporting, "export", lambda *_, **__: None)
    monkeypatch.setitem(saving.WRITERS, "portable", write)
    done = detops("export", WHOLE, *PORTABLE)
    assert done.status == status and cause in done.err


def test_a_failure_elsewhere_is_not_blamed_on_the_output(detops, older, monkeypatch):
    monkeypatch.setitem(saving.WRITERS, "portable", lambda *_: Path("cache/kernel.cpp").write_text(""))
    done = detops("export", WHOLE, *PORTABLE)
    assert done.status == 1 and "cache/kernel.cpp" in done.err and "cannot write m.pt2" not in done.err


def test_run_draws_what_it_can_of_a_models_own_outputs(detops):
    assert detops("export", "tests.cli.own:WithLandmarks", *PORTABLE).status == 0
    to_pil_image(photograph()).save("photo.png")
    assert "with 4 of 4 detections" in detops("run", "photo.png", "--model", "m.pt2", "--min-score", 0).out


def test_run_names_boxes_that_it_cannot_draw(detops):
    torch.export.save(inductor_detops.export(own.WithAngles().eval(), [photograph()]), "m.pt2")
    to_pil_image(photograph()).save("photo.png")
    done = detops("run", "photo.png", "--model", "m.pt2", "--min-score", 0)
    assert done.status == 2 and "m.pt2 gives boxes [4, 5], scores [4], labels [4], but" in done.err


def test_being_told_to_stop_leaves_nothing(detops, older, monkeypatch):
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        detops("export", WHOLE, *PORTABLE)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_check_needs_detections(detops):
    command = "export", "tests.cli.own:OnlyInTheDark", *PORTABLE
    done = detops(*command)
    assert done.status == 2 and "finds nothing in any of 4 drawn pictures" in done.err and "--image" in done.err
    assert "Exporting" not in done.err and not os.listdir()
    Image.new("RGB", (640, 480)).save("dark.png")
    done = detops(*command, "--image", "dark.png")
    assert done.status == 0 and "on dark.png (640x480)" in done.out and "4 of 4 detections match" in done.out
    assert torch.export.load("m.pt2").example_inputs[0][0][0].shape[1:] != (480, 640)


def test_untrained_weights_are_marked_and_replace_no_trained_ones(detops, refused, monkeypatch):
    monkeypatch.setattr(detectors, "build_detector", lambda *_, **__: own.Whole().eval())
    for _ in ("new", "over an untrained file"):
        done = detops("export", NAME, *PORTABLE)
        assert done.status == 0 and "no route to host" in done.err and "untrained" in done.out
    to_pil_image(photograph()).save("photo.png")
    assert "untrained" in detops("run", "photo.png", "--model", "m.pt2").out
    assert has_banner("out/photo.detections.png")

    with monkeypatch.context() as online:
        online.setattr(detectors, "load_coco", lambda *_, **__: own.Whole().eval())
        assert "COCO weights" in detops("export", NAME, *PORTABLE).out
    assert loading.load_exported(Path("m.pt2")).categories[1] == "person"
    assert "untrained ones shall not replace m.pt2" in refused("export", NAME, *PORTABLE)


def test_bad_input_is_refused_before_exporting(detops, refused, no_exporting, monkeypatch):
    torch.save(own.Whole(), "pickled.pth")
    torch.save(own.Whole().state_dict(), "w.pth")
    Path("cut.pth").write_bytes(Path("w.pth").read_bytes()[:-100])
    Image.new("RGB", (2, 2)).save("dot.png")
    os.mkfifo("pipe")
    Path("folder").mkdir()
    before = sorted(os.listdir())
    cases = {
        "unknown model 'yolo'": ["yolo"],
        "cannot import gone": ["gone:build"],
        "neither a torch.nn.Module": ["torchvision.ops:nms"],
        "cannot read gone.pth: No such file": [NAME, "--weights", "gone.pth"],
        "not a checkpoint of plain tensors": [WHOLE, "--weights", "pickled.pth"],
        "w.pth does not fit maskrcnn": [NAME, "--weights", "w.pth"],
        "w.pth does not fit tests.zoo": ["tests.zoo.tiny:tiny_mask_rcnn", "--weights", "w.pth"],
        "cannot read w.pth: it is not a picture": [WHOLE, "--image", "w.pth"],
        "the command reads that file": [WHOLE, "--weights", "w.pth", "--out", "folder/../w.pth"],
        "--out takes a file": [WHOLE, "--out", "new/"],
        "each side must be 3 to": [WHOLE, "--image", "dot.png"],
        "each side of --size must be at least 3": [WHOLE, "--size", "2x40"],
        "cut.pth: it is damaged": [WHOLE, "--weights", "cut.pth"],
        "it needs tests.cli.own.Whole": [WHOLE, "--weights", "pickled.pth"],
        "folder is a folder": [WHOLE, "--out", "folder"],
        "w.pth is not a folder": [WHOLE, "--out", "w.pth/m.pt2"],
        "--cpu is for --format pt2": [WHOLE, "--cpu", "x86-64-v3"],
        "not an ordinary file": [WHOLE, "--out", "pipe"],
    }
    for cause, arguments in cases.items():
        assert cause in refused("export", *PORTABLE, *arguments)
    for model, cause in {"tests.cli.own:Classifier": "must return a list", "torch.nn:ReLU": "model([image])"}.items():
        done = detops("export", model, *PORTABLE)
        assert done.status == 2 and cause in done.err

    def read_only(*_, **__):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(tempfile, "mkdtemp", read_only)
    assert "cannot write m.pt2: Read-only file system" in refused("export", WHOLE, *PORTABLE)
    assert sorted(os.listdir()) == before


def test_a_missing_extra_is_named(refused, no_exporting, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if "onnx" in name else find(name, *a))
    advice = "onnxruntime. Run: pip install 'inductor-detops[onnx]'"
    assert advice in refused("export", WHOLE, "--format", "onnx", "--out", "m.onnx")
    Path("m.onnx").write_bytes(b"\x08\x0a")
    Image.new("RGB", (9, 9)).save("photo.png")
    assert advice in refused("run", "photo.png", "--model", "m.onnx")


def test_run_refuses_a_damaged_or_foreign_file(detops, refused):
    assert detops("export", WHOLE, *PORTABLE).status == 0
    whole = Path("m.pt2").read_bytes()
    Image.new("RGB", (9, 9)).save("photo.png")
    Path("empty.pt2").touch()
    Path("cut.pt2").write_bytes(whole[: len(whole) // 2])
    Path("changed.pt2").write_bytes(whole.replace(b"sigmoid", b"sigmoie", 1))
    Path("cut.onnx").write_bytes(b"\x08\x0a\x12\x7f")
    torch.save(own.Whole().state_dict(), "w.pth")
    torch.export.save(torch.export.export(own.Classifier(), ([photograph()],)), "classifier.pt2")
    with zipfile.ZipFile("other-cpu.pt2", "w") as archive:
        archive.writestr("m/data/aotinductor/model/code.so", "")
        archive.writestr(f"m/extra/{label.KEY}", label.Label(cpu=["linux", "s390x", "ZVECTOR"]).dumps())
    causes = {
        "gone.pt2": "cannot read gone.pt2: No such file",
        "empty.pt2": "not an exported model",
        "photo.png": "not an exported model",
        "w.pth": "a checkpoint goes after --weights",
        "cut.pt2": "it is damaged",
        "changed.pt2": "fails its checksum",
        "cut.onnx": "it is damaged",
        "classifier.pt2": "is not a detector",
        "other-cpu.pt2": "was built for linux s390x ZVECTOR",
    }
    for name, cause in causes.items():
        assert cause in refused("run", "photo.png", "--model", name)
    assert "holds its own" in refused("run", "photo.png", "--model", "m.pt2", "--weights", "w.pth")
    assert "pass --model m.pt2" in refused("run", "m.pt2", "photo.png")
    assert not Path("out").exists()

    Image.new("RGB", (1, 1)).save("dot.png")
    done = detops("run", "dot.png", "--model", "m.pt2")
    assert done.status == 2 and "m.pt2 cannot run on dot.png" in done.err


@pytest.mark.parametrize(("built", "suits"), [("DEFAULT", True), ("AVX2", True), ("AVX512", False)])
def test_a_package_needs_the_instructions_that_it_was_built_for(monkeypatch, built, suits):
    monkeypatch.setattr(label, "this_cpu", lambda: ["linux", "x86_64", "AVX2"])
    assert label.Label(cpu=["linux", "x86_64", built]).suits_this_cpu() == suits
    assert label.Label(cpu=["linux", "x86_64", built], checks_cpu=True).suits_this_cpu()
    assert not label.Label(cpu=["linux", "aarch64", built], checks_cpu=True).suits_this_cpu()


@on_x86
def test_a_level_that_this_cpu_could_not_check_is_refused(refused, no_exporting, monkeypatch):
    monkeypatch.setattr(torch._inductor.cpu_vec_isa, "x86_isa_checker", lambda: ["avx2"])
    line = refused("export", WHOLE, "--format", "pt2", "--cpu", "x86-64-v4", "--out", "m.pt2")
    assert "cannot run a package for x86-64-v4" in line


@on_x86
@pytest.mark.slow
def test_a_package_for_a_level(detops):
    done = detops("export", WHOLE, "--format", "pt2", "--cpu", "x86-64-v2", "--out", "m.pt2")
    assert done.status == 0 and "cpu      for x86-64-v2" in done.out
    assert loading._archive_label(Path("m.pt2")).cpu == ["linux", "x86_64", "DEFAULT"]
    with zipfile.ZipFile("m.pt2") as archive:
        assert any(b"-march=x86-64-v2" in archive.read(name) for name in archive.namelist() if name.endswith(".cpp"))
