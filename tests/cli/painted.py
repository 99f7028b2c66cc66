"""Pictures of a red, a green and a blue slab, their annotations, and detectors that find them nearly right."""

import contextlib
import copy
import io
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision.ops import batched_nms

from inductor_detops.zoo.pictures import load_picture

COLOURS = ("red", "green", "blue")
ALONG = torch.linspace(0, 1, 17)[:, None]


class Slabs(nn.Module):
    """One detection for each channel, labelled from 0. Its box is that of the bright pixels."""

    def forward(self, images):
        (image,) = images
        bright = image > 0.5
        x, y = (bright.any(axis).float() for axis in (1, 2))
        corner = torch.stack([x.argmax(1), y.argmax(1)], 1).float()
        boxes = torch.cat([corner, corner + torch.stack([x.sum(1), y.sum(1)], 1)], 1)
        points = torch.lerp(boxes[:, None, :2], boxes[:, None, 2:], ALONG)
        found = {"boxes": boxes, "scores": image.amax((1, 2)), "labels": torch.arange(3)}
        return [found | {"masks": bright[:, None].float(), "keypoints": nn.functional.pad(points, (0, 1), value=1)}]


class Shifted(Slabs):
    def forward(self, images):
        (found,) = super().forward(images)
        return [found | {"boxes": found["boxes"] + 2}]


class WorseInBf16(Slabs):
    def forward(self, images):
        (found,) = super().forward(images)
        return [found | {"boxes": found["boxes"] + 2 * torch.is_autocast_enabled("cpu")}]


class NanForBlue(Slabs):
    def forward(self, images):
        (found,) = super().forward(images)
        return [found | {"scores": found["scores"] * torch.tensor([1, 1, torch.nan])}]


class Choosy(Slabs):
    def __init__(self):
        super().__init__()
        self.score_thresh, self.nms_thresh, self.max_det = 0.8, 0.5, 2

    def forward(self, images):
        (found,) = super().forward(images)
        (rows,) = torch.where(found["scores"] > self.score_thresh)
        keep = batched_nms(*(found[key][rows] for key in ("boxes", "scores", "labels")), self.nms_thresh)
        return [{key: value[rows[keep][: self.max_det]] for key, value in found.items()}]


class WithOtherOutputs(Slabs):
    def forward(self, images):
        (found,) = super().forward(images)
        turned = nn.functional.pad(found["boxes"], (0, 1))
        return [found | {"count": torch.ones(3), "keypoints": None, "rotated_boxes": turned}]


class MasksIfUpright(Slabs):
    def forward(self, images):
        (found,) = super().forward(images)
        return [{key: value for key, value in found.items() if key != "masks" or images[0].shape[1] == 72}]


def paint(folder, ids=(1, 2, 3), count=8):
    """Writes the pictures and returns their annotations, which are off by a few pixels. The last has no object."""
    rng, objects, images = random.Random(0), [], []
    Path(folder).mkdir(exist_ok=True)
    for index in range(count):
        width, height = (80, 60) if index % 2 else (56, 72)
        planes = [Image.new("L", (width, height)) for _ in COLOURS]
        for plane, category in zip(planes, ids, strict=True):
            x, y, w, h = (rng.randint(*span) for span in ((3, 25), (3, 25), (14, 26), (14, 26)))
            ImageDraw.Draw(plane).rectangle((x, y, x + w - 1, y + h - 1), rng.randint(140, 255))
            x, y, w, h = (side + rng.randint(-2, 2) for side in (x, y, w, h))
            points = torch.cat([torch.tensor([x, y]) + ALONG * torch.tensor([w, h]), torch.full((17, 1), 2)], 1)
            record = {"id": len(objects) + 1, "image_id": index + 1, "category_id": category, "iscrowd": 0}
            record |= {"bbox": [x, y, w, h], "area": w * h, "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]]}
            objects += [record | {"keypoints": points.flatten().tolist(), "num_keypoints": 17}] * (index < count - 1)
        Image.merge("RGB", planes).save(Path(folder, f"{index}.png"))
        images.append({"id": index + 1, "file_name": f"{index}.png", "width": width, "height": height})
    categories = [{"id": category, "name": name} for category, name in zip(ids, COLOURS, strict=True)]
    return {"info": {}, "images": images, "categories": categories, "annotations": objects}


@torch.no_grad()
def by_pycocotools(model, folder, annotations, ids, kinds=("bbox", "segm", "keypoints"), sigmas=None):
    """Box AP50 and each mAP, as the command prints them. ``ids[label]`` is a category."""
    results = []
    for image in annotations["images"]:
        (found,) = model([load_picture(Path(folder, image["file_name"]))])
        for row, (x1, y1, x2, y2) in enumerate(found["boxes"].tolist()):
            plane = np.asfortranarray(found["masks"][row, 0] > 0.5, np.uint8)
            result = {"image_id": image["id"], "category_id": ids[int(found["labels"][row])]}
            result |= {"score": float(found["scores"][row]), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            points = {"keypoints": found["keypoints"][row].flatten().tolist()} if "keypoints" in kinds else {}
            results.append(result | points | {"segmentation": mask.encode(plane)})
    figures = []
    with contextlib.redirect_stdout(io.StringIO()):
        for kind in kinds:
            truth = COCO()
            truth.dataset = copy.deepcopy(annotations)
            truth.createIndex()
            evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), kind)
            if sigmas is not None:
                evaluation.params.kpt_oks_sigmas = np.array(sigmas)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
            figures += [evaluation.stats[1]] * (kind == "bbox") + [evaluation.stats[0]]
    return [f"{figure:.4f}" for figure in figures]
