"""SSD's post-processing for all classes at once. torchvision's loops over them, which would be unrolled 90 times."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import boxes as box_ops

from ..._compat.shapes import smaller
from .library import DETECTION, stand_in


@stand_in(
    f"{DETECTION}.ssd:SSD.postprocess_detections",
    "b40379efb03b",
    keeps=("box_ops.batched_nms", "box_ops.clip_boxes_to_image"),
)
def postprocess_detections(
    self: Any, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: list[tuple[int, int]]
) -> list[dict[str, Tensor]]:
    # The best of a class that pass the threshold are those of its best that pass it. A NaN passes none.
    by_class = head_outputs["cls_logits"].softmax(-1)[:, :, 1:].transpose(1, 2).nan_to_num(-1.0)
    best_scores, best_anchors = by_class.topk(smaller(self.topk_candidates, by_class.shape[2]))
    detections = []
    for i, (anchors, shape) in enumerate(zip(image_anchors, image_shapes, strict=True)):
        classes, ranks = torch.where(best_scores[i] > self.score_thresh)
        scores, rows = best_scores[i, classes, ranks], best_anchors[i, classes, ranks]
        boxes = self.box_coder.decode_single(head_outputs["bbox_regression"][i], anchors)
        boxes = box_ops.clip_boxes_to_image(boxes, shape)[rows]
        labels = classes + 1
        keep = box_ops.batched_nms(boxes, scores, labels, self.nms_thresh)[: self.detections_per_img]
        detections.append({"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]})
    return detections
