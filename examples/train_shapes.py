"""A small Mask R-CNN learns drawn shapes, once in eager and once compiled, and is scored by COCO mAP.

    python examples/train_shapes.py [--steps 800] [--images 1000] [--out out/train_shapes.png]

The weights of the compiled training then compare eager, compiled fp32 and compiled bf16 inference, and those of the
eager training compare fp32 with int8.
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core.mask import encode
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from rich.console import Console
from rich.progress import Progress, TextColumn, track
from rich.table import Table
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, box_convert, box_iou, masks_to_boxes

import inductor_detops
from inductor_detops.deploy import quantize

SIDE, BATCH, WIDTH, STEPS, VALIDATION_IMAGES, CALIBRATION_IMAGES = 96, 2, 32, 800, 1000, 64
SHAPES = {1: "ellipse", 2: "rectangle", 3: "triangle"}

Sample = tuple[Tensor, dict[str, Tensor]]


def draw_mask(shape: str, rng: random.Random) -> Tensor:
    width = rng.randint(18, 40)
    height = round(width * rng.uniform(0.8, 1.25))
    left, top = rng.randrange(SIDE - width), rng.randrange(SIDE - height)
    right, bottom = left + width, top + height
    canvas = Image.new("L", (SIDE, SIDE))
    pen = ImageDraw.Draw(canvas)
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (rng.randint(left, right), top)], fill=1)
    else:
        getattr(pen, shape)([left, top, right, bottom], fill=1)
    return torch.from_numpy(np.array(canvas))


def draw_sample(rng: random.Random) -> Sample:
    """One to five shapes of any bright colour on dark noise. A shape whose box touches an earlier one is left out."""
    image = 0.3 * torch.rand(3, SIDE, SIDE, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    boxes, labels, masks = torch.empty(0, 4), [], []
    for label in rng.choices(list(SHAPES), k=5):
        mask = draw_mask(SHAPES[label], rng)
        box = masks_to_boxes(mask[None]) + torch.tensor([0, 0, 1, 1])
        if not box_iou(box, boxes).any():
            image += mask * torch.tensor([rng.uniform(0.2, 0.7) for _ in range(3)])[:, None, None]
            boxes, labels, masks = torch.cat([boxes, box]), [*labels, label], [*masks, mask]
    return image, {"boxes": boxes, "labels": torch.tensor(labels), "masks": torch.stack(masks)}


def small_mask_rcnn() -> MaskRCNN:
    """torchvision's own class, on five convolutions that give one map at stride 8."""
    torch.manual_seed(0)
    layers = [(3, 16, 2), (16, WIDTH, 2), (WIDTH, WIDTH, 2), (WIDTH, WIDTH, 1), (WIDTH, WIDTH, 1)]
    backbone = nn.Sequential(*(Conv2dNormActivation(inputs, outputs, stride=step) for inputs, outputs, step in layers))
    backbone.out_channels = WIDTH
    return MaskRCNN(
        backbone,
        min_size=SIDE,
        max_size=SIDE,
        rpn_anchor_generator=AnchorGenerator(((20, 28, 40),), ((1.0,),)),
        rpn_batch_size_per_image=64,
        rpn_pre_nms_top_n_train=100,
        rpn_post_nms_top_n_train=40,
        rpn_pre_nms_top_n_test=100,
        rpn_post_nms_top_n_test=20,
        box_roi_pool=MultiScaleRoIAlign(["0"], 5, 2),
        box_head=TwoMLPHead(WIDTH * 5 * 5, 96),
        box_predictor=FastRCNNPredictor(96, len(SHAPES) + 1),
        box_batch_size_per_image=24,
        box_positive_fraction=0.5,
        box_detections_per_img=10,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        mask_head=MaskRCNNHeads(WIDTH, [16], 1),
        mask_predictor=MaskRCNNPredictor(16, 16, len(SHAPES) + 1),
    )


def train(model: nn.Module, steps: int, title: str) -> list[float]:
    """Returns the loss of each step. Every call sees the same pictures."""
    rng, losses = random.Random(0), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    model.train()
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[loss]}")) as progress:
        task = progress.add_task(title, total=steps, loss="")
        for _ in range(steps):
            images, targets = zip(*(draw_sample(rng) for _ in range(BATCH)), strict=True)
            loss = sum(model(list(images), list(targets)).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
            progress.update(task, advance=1, loss=f"loss {losses[-1]:.2f}")
    model.eval()
    return losses


def in_int8(model: nn.Module) -> Callable[..., Any]:
    """Calibrated on the first pictures of the training, and compiled."""
    rng = random.Random(0)
    images = [draw_sample(rng)[0] for _ in range(CALIBRATION_IMAGES)]
    program = quantize(inductor_detops.export(model, images[:1], fixed_size=True), images)
    return inductor_detops.compile(program.module(), fullgraph=True)


@dataclass(frozen=True)
class Score:
    box_map: float
    box_ap50: float
    mask_map: float


def coco_records(per_image: list[dict[str, Tensor]]) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    for image_id, objects in enumerate(per_image):
        boxes = box_convert(objects["boxes"], "xyxy", "xywh").tolist()
        for row, box in enumerate(boxes):
            mask = (objects["masks"][row] > 0.5).view(SIDE, SIDE)
            records.append(
                {
                    "id": len(records) + 1,
                    "image_id": image_id,
                    "category_id": int(objects["labels"][row]),
                    "bbox": box,
                    "segmentation": encode(np.asfortranarray(mask, dtype=np.uint8)),
                    "area": int(mask.sum()),
                    "iscrowd": 0,
                    "score": float(objects["scores"][row]) if "scores" in objects else 1.0,
                }
            )
    return records


@torch.no_grad()
def evaluate(detect: Callable[..., Any], samples: list[Sample], title: str) -> Score:
    found = coco_records([detect([image])[0] for image, _ in track(samples, title)])
    if not found:
        return Score(0.0, 0.0, 0.0)
    truth = COCO(
        {
            "images": [{"id": index, "height": SIDE, "width": SIDE} for index in range(len(samples))],
            "categories": [{"id": label, "name": name} for label, name in SHAPES.items()],
            "annotations": coco_records([target for _, target in samples]),
        }
    )
    boxes, masks = (COCOeval_faster(truth, truth.loadRes(found), kind) for kind in ("bbox", "segm"))
    for evaluation in (boxes, masks):
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return Score(box_map=boxes.stats[0], box_ap50=boxes.stats[1], mask_map=masks.stats[0])


def plot(curves: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        window = max(1, len(losses) // 40)
        (line,) = axes.plot(losses, alpha=0.2, linewidth=0.6)
        means = np.convolve(losses, np.ones(window) / window, "valid")
        axes.plot(np.arange(len(means)) + window // 2, means, color=line.get_color(), label=name)
    axes.set(title="Mask R-CNN on drawn shapes", xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(path)


def compare(steps: int, images: int, plot_path: Path) -> dict[tuple[str, str], Score]:
    """Trains twice from the same weights. Returns a score for each pair of training and inference."""
    plot_path.parent.mkdir(parents=True, exist_ok=True)
    rng = random.Random(1)
    samples = [draw_sample(rng) for _ in range(images)]

    model = small_mask_rcnn()
    curves = {"eager": train(model, steps, "training, eager")}
    scores = {("eager", "eager"): evaluate(model, samples, "scoring it")}
    scores["eager", "compiled int8"] = evaluate(in_int8(model), samples, "scoring it, compiled int8")

    with inductor_detops.enable():
        model = small_mask_rcnn()
        compiled = torch.compile(model, fullgraph=True)
        curves["compiled"] = train(compiled, steps, "training, compiled")
        plot(curves, plot_path)
        ways = {"eager": model, "compiled fp32": compiled, "compiled bf16": torch.autocast("cpu")(compiled)}
        for name, detect in ways.items():
            scores["compiled", name] = evaluate(detect, samples, f"scoring it, {name}")
    return scores


def show(scores: dict[tuple[str, str], Score]) -> None:
    table = Table("training", "inference", "box AP50", "box mAP", "mask mAP")
    for names, score in scores.items():
        table.add_row(*names, *(f"{value:.4f}" for value in (score.box_ap50, score.box_map, score.mask_map)))
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=STEPS, help="of each training")
    parser.add_argument("--images", type=int, default=VALIDATION_IMAGES, help="to validate on")
    parser.add_argument("--out", type=Path, default=Path("out/train_shapes.png"), help="the plot of the losses")
    args = parser.parse_args()
    if args.out.suffix not in (".png", ".jpg"):
        parser.error(f"--out must end in .png or .jpg, but is {args.out}")
    if min(args.steps, args.images) < 1:
        parser.error(f"--steps and --images must be positive, but are {args.steps} and {args.images}")
    show(compare(args.steps, args.images, args.out))
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
