"""YOLO-style post-processing as one graph: filter by score, top-k, class-aware NMS, slice.

python examples/yolo_postprocess.py
"""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

import inductor_detops


def postprocess(
    predictions: Tensor,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    max_candidates: int = 1000,
    max_detections: int = 100,
) -> list[dict[str, Tensor]]:
    """``predictions`` is ``[images, anchors, 5 + classes]``: centre, size, objectness and a probability a class."""
    detections = []
    for rows in predictions:
        scores, labels = (rows[:, 4:5] * rows[:, 5:]).max(dim=1)
        confident = scores > score_threshold
        boxes, scores, labels = rows[confident, :4], scores[confident], labels[confident]

        scores, best = scores.topk(min(max_candidates, len(scores)))
        boxes, labels = box_convert(boxes[best], "cxcywh", "xyxy"), labels[best]

        keep = batched_nms(boxes, scores, labels, iou_threshold)[:max_detections]
        detections.append({"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]})
    return detections


def simulate_head(objects: int, anchors: int = 8400, classes: int = 80, seed: int = 0) -> Tensor:
    """One image's predictions as a trained head gives them: eight anchors fire on each object, the rest on nothing."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.rand(anchors, 5 + classes, generator=generator)
    rows[:, :2] *= 640
    rows[:, 2:4] = 20 + 100 * rows[:, 2:4]
    firing = rows[: 8 * objects].view(objects, 8, 5 + classes)
    firing[:, :, :4] = firing[:, :1, :4] + 2 * torch.randn(objects, 8, 4, generator=generator)
    firing[:, :, 4] = 0.5 + 0.5 * firing[:, :, 4]
    firing[:, 1:, 5:] = firing[:, :1, 5:]
    rows[8 * objects :, 4] *= 0.1
    return rows[None, torch.randperm(anchors, generator=generator)]


def main() -> None:
    inductor_detops.enable()
    compiled = torch.compile(postprocess, fullgraph=True)
    for objects in (300, 12, 1, 0):
        predictions = simulate_head(objects)
        (expected,), (found,) = postprocess(predictions), compiled(predictions)
        print(f"{objects} objects: eager keeps {len(expected['boxes'])}, compiled keeps {len(found['boxes'])}")


if __name__ == "__main__":
    main()
