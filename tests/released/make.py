"""How the files in ``data`` were made. They stand for files that users hold, so never write them again.

Copy this folder, without ``data``, to ``tests/released`` in a checkout of 8948ddd. Then, in that checkout, with
torch 2.14.1 and the ``dev`` extra::

    python -m tests.released.make

Each file is as the release wrote it, except that paths lose their folders, the benchmark's system loses its version,
and the example image in a program is set to zero, which keeps its shape and lets it compress. The pictures are
scikit-image's ``coffee`` (Rachel Michetti, CC0) and ``astronaut`` (NASA, public domain), made smaller.
"""

import contextlib
import io
import json
import lzma
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import skimage.data
import torch
from PIL import Image
from torch import nn
from torchvision.models import WeightsEnum
from torchvision.models.detection import KeypointRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

import inductor_detops
from inductor_detops.cli import main as detops
from tests.released import interface
from tests.released.stored import DATA, PICTURES, assert_same, picture, unpacked

WIDTH, CLASSES = 8, 3
BREAKING = """import torch


def postprocess(scores):
    print("postprocessing")
    if scores.max() > 0.5:
        scores = scores * 2
    return scores + 1


def build():
    return postprocess, (torch.linspace(0, 1, 8),)
"""


def rcnn(family, **heads):
    stages = {
        name: Conv2dNormActivation(inputs, WIDTH, stride=stride, norm_layer=FrozenBatchNorm2d)
        for name, inputs, stride in [("0", 3, 4), ("1", WIDTH, 2)]
    }
    return family(
        BackboneWithFPN(nn.ModuleDict(stages), {name: name for name in stages}, [WIDTH] * 2, WIDTH),
        min_size=192,
        max_size=256,
        rpn_anchor_generator=AnchorGenerator(((48,), (128,), (192,)), ((0.5, 1.0, 2.0),) * 3),
        rpn_pre_nms_top_n_test=20,
        rpn_post_nms_top_n_test=20,
        box_head=TwoMLPHead(WIDTH * 49, 16),
        box_predictor=FastRCNNPredictor(16, CLASSES),
        box_detections_per_img=6,
        **heads,
    ).eval()


def mask_rcnn(*args, **kwargs):
    head, predictor = MaskRCNNHeads(WIDTH, [WIDTH], 1), MaskRCNNPredictor(WIDTH, WIDTH, CLASSES)
    return rcnn(MaskRCNN, mask_head=head, mask_predictor=predictor)


def keypoint_rcnn():
    head, predictor = KeypointRCNNHeads(WIDTH, [WIDTH]), KeypointRCNNPredictor(WIDTH, 3)
    return rcnn(KeypointRCNN, keypoint_head=head, keypoint_predictor=predictor)


def without_folders(text):
    return re.sub(r"""(?<![\w./:)\]])(?:/[\w.+-]+)+/(?=[\w.+-]+\.py)""", "", text)


def clean_program(path):
    cleaned = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(cleaned, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".json"):
                content = without_folders(content.decode()).encode()
            elif "/sample_inputs/" in name:
                inputs = torch.load(io.BytesIO(content))
                inputs[0][0][0].zero_()
                torch.save(inputs, buffer := io.BytesIO())
                content = buffer.getvalue()
            target.writestr(zipfile.ZipInfo(name), content)
    return cleaned.getvalue()


def clean_onnx(path):
    def clean(message):
        for field, value in message.ListFields():
            if field.name in ("doc_string", "value") and isinstance(value, str):
                setattr(message, field.name, without_folders(value))
            elif field.message_type:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    clean(inner)

    clean(model := onnx.load(path))
    return model.SerializeToString()


def store(name, content):
    (DATA / f"{name}.xz").write_bytes(lzma.compress(content))


def write_pictures():
    for name, source, size in zip(PICTURES, ("coffee", "astronaut"), [(96, 72), (67, 101)], strict=True):
        Image.fromarray(getattr(skimage.data, source)()).resize(size).save(DATA / f"{name}.png")


def write_programs():
    from inductor_detops.zoo.seeded import seed_weights

    for build in (mask_rcnn, keypoint_rcnn):
        model, name = seed_weights(build(), picture("wide")), f"{build.__name__}.pt2"
        torch.export.save(inductor_detops.export(model, [torch.zeros(3, 80, 120)]), name)
        store(name, clean_program(name))


def write_exports():
    """The small model stands in for torchvision's, since only then does a label say all that it can.

    The program is refused the COCO weights, and so is marked as untrained. The ONNX model is given seeded weights in
    their place, and so holds COCO's class names.
    """
    from inductor_detops.zoo import detectors
    from inductor_detops.zoo.seeded import seed_weights

    def export(kind, name, clean):
        assert detops(["export", "maskrcnn_resnet50_fpn", "--format", kind, "--out", name]) == 0
        store(name, clean(name))

    with (
        mock.patch.object(detectors, "build_detector", mask_rcnn),
        mock.patch.object(WeightsEnum, "get_state_dict", side_effect=OSError("offline")),
    ):
        export("portable", "labelled.pt2", clean_program)
        with mock.patch.object(detectors, "load_coco", return_value=seed_weights(mask_rcnn(), picture("wide"))):
            export("onnx", "labelled.onnx", clean_onnx)


def write_detections():
    """Noise well above rounding must change nothing, or another CPU could tip a decision that is on its edge."""
    from inductor_detops.cli.loading import load_exported

    arrays, generator = {}, torch.Generator().manual_seed(0)
    for name in ("mask_rcnn.pt2", "keypoint_rcnn.pt2", "labelled.pt2", "labelled.onnx"):
        Path(name).write_bytes(unpacked(name))
        model = load_exported(Path(name)).model
        for picture_name in PICTURES:
            image = picture(picture_name)
            (found,) = model([image])
            for _ in range(20):
                assert_same(model([image + 1e-5 * torch.randn(image.shape, generator=generator)])[0], found)
            keys = ("labels", "scores") if name.startswith("labelled") else found
            arrays |= {f"{name}/{picture_name}/{key}": found[key].numpy() for key in keys}
    np.savez_compressed(DATA / "detections.npz", **arrays)


def write_baseline():
    Path("breaking.py").write_text(BREAKING)
    assert detops(["explain", "breaking.py:build", "--no-measure", "--json", "breaks.json"]) == 0
    (DATA / "breaking.py.txt").write_text(BREAKING)
    # One folder stays, since a baseline has to hold wherever the code has moved to.
    text = without_folders(Path("breaks.json").read_text())
    (DATA / "breaks.json").write_text(text.replace('"file": "', '"file": "/project/'))


def write_benchmark():
    def run(*arguments):
        return subprocess.check_output([sys.executable, "-m", *arguments], cwd=DATA.parents[2])

    target = DATA / "benchmark.json"
    options = ["--suite", "ops", "--only", "batched_nms", "--contenders", "eager", "--turns", "1"]
    run("benchmarks", *options, "--json", target)
    report = json.loads(target.read_text())
    report["machine"]["system"] = "Linux"
    target.write_text(json.dumps(report, indent=1) + "\n")
    (DATA / "benchmark.txt").write_bytes(run("benchmarks.tables", target))


def write_interface():
    sections = []
    for name, describe in interface.SECTIONS.items():
        lines = ",\n".join(f"  {json.dumps(path)}: {json.dumps(facts)}" for path, facts in describe().items())
        sections.append(f' "{name}": {{\n{lines}\n }}')
    (DATA / "interface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def main():
    DATA.mkdir()
    with contextlib.ExitStack() as stack, torch.no_grad():
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        write_interface()
        write_baseline()
        write_benchmark()
        write_pictures()
        write_programs()
        write_exports()
        write_detections()


if __name__ == "__main__":
    main()
