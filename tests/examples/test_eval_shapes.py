"""``detops eval`` on the shapes example, against pycocotools."""

import json
import random

import pytest
import torch
from torchvision.transforms.functional import to_pil_image

import inductor_detops
from inductor_detops.cli import main
from inductor_detops.deploy import quantize
from tests.cli.painted import by_pycocotools
from tests.cli.test_eval import figures

pytestmark = pytest.mark.examples


def test_eager_bf16_and_an_int8_package(tmp_path, monkeypatch, capsys):
    from examples import train_shapes as shapes  # Not at the top: the default suite has no matplotlib.

    monkeypatch.chdir(tmp_path)
    model, rng = shapes.small_mask_rcnn(), random.Random(1)
    shapes.train(model, shapes.STEPS, "training")
    torch.save(model.state_dict(), "shapes.pt")
    images, targets = zip(*(shapes.draw_sample(rng) for _ in range(200)), strict=True)
    for index, image in enumerate(images):
        to_pil_image(image).save(f"{index}.png")
    side = {"height": shapes.SIDE, "width": shapes.SIDE}
    annotations = {
        "info": {},
        "images": [{"id": index, "file_name": f"{index}.png", **side} for index in range(len(images))],
        "categories": [{"id": label, "name": name} for label, name in shapes.SHAPES.items()],
        "annotations": shapes.coco_records(targets),
    }
    (tmp_path / "coco.json").write_text(json.dumps(annotations, default=bytes.decode))
    program = quantize(inductor_detops.export(model, images[:1], fixed_size=True), list(images[:32]))
    with inductor_detops.enable():
        package = torch._inductor.aoti_compile_and_package(program, package_path="int8.pt2")

    capsys.readouterr()
    options = "--weights shapes.pt --annotations coco.json --labels ids --bf16 --exported int8.pt2 --max-drop 0.02"
    assert main(["eval", "examples.train_shapes:small_mask_rcnn", *options.split()]) == 0
    found = figures(capsys.readouterr().out)
    ways = {
        "eager": model,
        "compiled bf16": torch.autocast("cpu")(inductor_detops.compile(model, dynamic=False)),
        "int8.pt2": torch._inductor.aoti_load_package(package),
    }
    assert found == {
        name: by_pycocotools(way, ".", annotations, range(4), ("bbox", "segm")) for name, way in ways.items()
    }
    assert len({tuple(row) for row in found.values()}) == 3 and float(found["eager"][0]) > 0.8
