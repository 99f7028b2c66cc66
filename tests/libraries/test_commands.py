"""Each library's model on the command line, named as its users name it."""

import pytest
import torch
from torchvision.transforms.functional import to_pil_image

from benchmarks import libraries
from tests.cli.conftest import detops  # noqa: F401 (a fixture)
from tests.libraries.scenes import pictures

pytestmark = pytest.mark.integrations
(IMAGE,) = pictures([(128, 160)])


def detectron2(folder):
    pytest.importorskip("detectron2")
    (folder / "config.yaml").write_text(libraries.detectron2_config("Faster R-CNN", small=True).dump())
    torch.save({"model": libraries.detectron2_model("Faster R-CNN", IMAGE, small=True).state_dict()}, folder / "w.pth")
    return "config.yaml", "--weights", "w.pth"


def mmdet(folder):
    libraries.mmdet_config("RetinaNet", small=True).dump(str(folder / "config.py"))
    torch.save({"state_dict": libraries.mmdet_model("RetinaNet", IMAGE, small=True).state_dict()}, folder / "w.pth")
    return "config.py", "--weights", "w.pth"


def ultralytics(folder):
    model = libraries.ultralytics_model("yolo11n.yaml", IMAGE)
    torch.save({"model": model.model, "train_args": {"imgsz": 160, "task": "detect"}}, folder / "best.pt")
    return ("best.pt",)


def transformers(folder):
    from transformers import RTDetrImageProcessor

    libraries.transformers_model("RT-DETR", IMAGE, small=True).save_pretrained(folder / "model")
    RTDetrImageProcessor(size={"height": 128, "width": 160}).save_pretrained(folder / "model")
    return ("model",)


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    to_pil_image(IMAGE).resize((320, 256)).save("picture.png")
    return tmp_path


@pytest.mark.parametrize("save", [detectron2, mmdet, ultralytics, transformers])
def test_explain_and_export(detops, folder, save):  # noqa: F811
    model = save(folder)
    explained = detops("explain", *model, "--image", "picture.png", "--no-measure", "--max-breaks", 0)
    assert explained.status == 0 and "1 graph," in explained.out, explained

    exported = detops("export", *model, "--format", "portable", "--image", "picture.png", "--out", "file.pt2")
    assert exported.status == 0 and "agrees" in exported.out, exported
    assert ("128x160 pixels alone" in exported.out) == (save is transformers)
    ran = detops("run", "picture.png", "--model", "file.pt2", "--min-score", 0)
    assert ran.status == 0 and "(320x256)" in ran.out and " of 0 detections" not in ran.out, ran


def test_run(detops, folder):  # noqa: F811
    ran = detops("run", "picture.png", "--model", *transformers(folder))
    assert ran.status == 0 and "agrees" in ran.out and "0 of 0" not in ran.out, ran


def test_a_name_with_no_weights_gets_seeded_ones(detops):  # noqa: F811
    done = detops("export", "yolo11n.yaml", "--format", "portable", "--size", "96x128", "--out", "file.pt2")
    assert done.status == 0 and "seeded, untrained weights" in done.out, done


@pytest.mark.parametrize("save", [detectron2, mmdet])
def test_a_checkpoint_of_another_model_is_refused(detops, folder, save):  # noqa: F811
    model = save(folder)
    stored = torch.load("w.pth")
    (state,) = stored.values()
    name = next(name for name in state if "cls" in name and name.endswith("weight"))
    state[name] = state[name][1:]
    torch.save(stored, "w.pth")
    done = detops("explain", *model, "--no-measure")
    assert done.status == 2 and f"does not fit {model[0]}: it has nothing of the shape of {name}" in done.err
