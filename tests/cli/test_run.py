import functools
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision.models import WeightsEnum
from torchvision.transforms.functional import to_pil_image

import inductor_detops
from inductor_detops.cli.drawing import draw
from inductor_detops.cli.run import output_paths
from inductor_detops.zoo.seeded import seed_weights
from tests.cli.drawings import has_banner
from tests.zoo.tiny import photograph, tiny_mask_rcnn


@pytest.fixture
def photo():
    to_pil_image(photograph()).save("photo.png")
    return "photo.png"


@pytest.fixture
def traced_only(monkeypatch):
    traced = functools.partial(inductor_detops.compile, backend="eager")
    monkeypatch.setattr("inductor_detops.activation.compiling.compile", traced)


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], ["tall.png"]])
def test_through_inductor(detops, photo, others):
    to_pil_image(photograph(110, 70)).save("tall.png")
    done = detops("run", photo, *others)
    assert done.status == 0
    assert re.findall(r"graphs +(\d+|none new)", done.out) == ["1", *["none new"] * len(others)]
    assert done.out.count("agrees: 12 of 12 detections match") == 1 + len(others)


def test_without_the_download_it_says_so_and_goes_on(detops, photo, traced_only):
    Path("other").mkdir()
    Image.open(photo).convert("L").resize((70, 110)).save("other/photo.jpg")
    done = detops("run", photo, "other/photo.jpg")
    assert done.status == 0
    assert "could not be downloaded: no route to host" in done.out and "untrained" in done.out
    assert "Compiling maskrcnn_resnet50_fpn" in done.err
    assert re.findall(r"graphs +(1|none new)", done.out) == ["1", "none new"]
    assert len(re.findall(r"time .* eager .*: \d+\.\d\dx\n +eager +agrees: 12 of 12", done.out)) == 2
    assert has_banner("out/photo.detections.png") and has_banner("out/photo-2.detections.png")


@pytest.mark.parametrize("source", ["download", "file"])
def test_trained_weights_get_no_notice(detops, photo, monkeypatch, source):
    state = seed_weights(tiny_mask_rcnn(num_classes=6), photograph()).state_dict()
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    if source == "download":
        monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: state)
    torch.save({"model": state}, "w.pth")
    done = detops("run", photo, "--out", "a/b", "--min-score", 0, *(["--weights", "w.pth"] * (source == "file")))
    assert done.status == 0 and "untrained" not in done.out and "with 12 of 12 detections" in done.out
    assert not has_banner("a/b/photo.detections.png")


def test_disagreement_with_eager_fails(detops, photo, monkeypatch):
    def miscompile(model, **_):
        return lambda images: [{**found, "boxes": found["boxes"] + 1} for found in model(images)]

    monkeypatch.setattr(torch, "compile", miscompile)
    done = detops("run", photo)
    assert done.status == 1 and "DIFFERS: 0 of 12" in done.out


def test_bad_input_gets_one_line_and_writes_nothing(refused, photo):
    Path("notes.jpg").write_text("hello")
    assert "cannot read notes.jpg: it is not a picture" in refused("run", photo, "notes.jpg")
    assert "cannot read gone.png: No such file" in refused("run", "gone.png")
    assert "unknown model 'yolo'" in refused("run", photo, "--model", "yolo")
    assert "cannot read notes.jpg: it is not a checkpoint" in refused("run", photo, "--weights", "notes.jpg")
    assert "cannot write notes.jpg" in refused("run", photo, "--out", "notes.jpg")
    assert not Path("out").exists()


def test_outputs_never_replace_an_input_or_each_other():
    images = [Path(name) for name in ("a/x.jpg", "b/X.png", "out/x.detections.png", "x-2.png")]
    names = [path.name for path in output_paths(images, Path("a/../out"))]
    assert names == ["x-2.detections.png", "X-3.detections.png", "x.detections.detections.png", "x-2-2.detections.png"]


def test_masks_boxes_and_keypoints_are_drawn_where_they_are():
    masks = torch.zeros(1, 1, 100, 120)
    masks[..., 50:60, 50:60] = 0.9
    found = {
        "boxes": torch.tensor([[30.0, 40, 100, 90]]),
        "scores": torch.tensor([0.9]),
        "labels": torch.tensor([7]),
        "masks": masks,
        "keypoints": torch.tensor([[[80.0, 70, 1]]]),
    }
    picture = draw(torch.zeros(3, 100, 120), found, ["background"], None)
    painted = [picture.getpixel(point) != (0, 0, 0) for point in ((55, 55), (100, 65), (80, 70), (65, 80), (110, 95))]
    assert painted == [True, True, True, False, False]
    nothing = {key: value[:0] for key, value in found.items()}
    assert draw(torch.zeros(3, 1, 1), nothing, [], "Untrained").size == (1, 1)


def test_a_negative_label_has_no_name():
    found = {"boxes": torch.tensor([[3.0, 20, 70, 30]]), "scores": torch.tensor([0.9]), "labels": torch.tensor([-1])}
    named, unnamed = (draw(torch.zeros(3, 40, 90), found, names, None) for names in (["cat"], []))
    assert named == unnamed == draw(torch.zeros(3, 40, 90), found | {"labels": torch.tensor([0])}, ["class -1"], None)
