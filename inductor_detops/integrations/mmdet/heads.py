"""From the heads' outputs to detections, in plain tensors.

MMDetection does these steps on ``InstanceData`` and ``ConfigDict``, which Dynamo cannot trace, and branches wherever
a set may be empty. The layers, the priors, the box coders and NMS are still the model's own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._compat.dynamo import is_tracing_here
from ..._compat.shapes import as_size, smaller, typical_value
from ..._core.precision import widen
from ..sampled_masks import paste_by_sampling
from ..sizes import with_free_sides

Config = dict[str, Any]
Fields = dict[str, Tensor]


class Frame(NamedTuple):
    """One image: its size in the batch, the picture's own size, and the first's width and height over the second's."""

    size: list[int]
    original: list[int]
    scale: Tensor


def _decoded(head: Any, priors: Tensor, deltas: Tensor, frame: Frame) -> Tensor:
    """With a spare row, the coder's test for none has a known answer."""
    boxes = head.bbox_coder.decode(pad(priors, (0, 0, 0, 1)), pad(widen(deltas), (0, 0, 0, 1)), max_shape=frame.size)
    return boxes[: priors.shape[0]]


def _rescaled(boxes: Tensor, frame: Frame) -> Tensor:
    return boxes * (1 / frame.scale).to(boxes).repeat(2)


def _survivors(home: Any, boxes: Tensor, scores: Tensor, labels: Tensor, config: Config, most: int | None) -> Fields:
    if not is_tracing_here() and not boxes.shape[0]:  # mmcv's own code fails on none.
        return {"bboxes": boxes, "scores": scores, "labels": labels}
    found, keep = home.batched_nms(boxes, scores, labels, config["nms"])
    return {"bboxes": found[:most, :4], "scores": found[:most, -1], "labels": labels[keep[:most]]}


def _rows(level: Tensor, width: int) -> Tensor:
    return widen(level.detach()).permute(1, 2, 0).reshape(-1, width)


def dense(head: Any, maps: Any, frames: list[Frame], config: Config, *, proposes: bool) -> list[Fields]:
    from mmdet.models.dense_heads import base_dense_head, rpn_head

    logits, deltas, *factors = head(maps)
    priors = head.prior_generator.grid_priors([x.shape[2:] for x in logits], widen(logits[0]).dtype, logits[0].device)
    per_level, results = config.get("nms_pre", -1), []
    for index, frame in enumerate(frames):
        chosen = []
        for level, places in enumerate(priors):
            scores = _rows(logits[level][index], head.cls_out_channels)
            scores = scores.sigmoid() if head.use_sigmoid_cls else scores.softmax(1)[:, :-1]
            if proposes:
                scores, rows = scores[:, 0].topk(smaller(len(scores), per_level) if per_level > 0 else len(scores))
                labels = torch.full_like(rows, level)
            else:
                filtered = base_dense_head.filter_scores_and_topk(scores, config.get("score_thr", 0), per_level)
                scores, labels, rows = filtered[:3]
            if factors:
                scores = scores * _rows(factors[0][level][index], 1)[rows, 0].sigmoid()
            chosen.append((places[rows], _rows(deltas[level][index], 4)[rows], scores, labels))
        places, offsets, scores, labels = [torch.cat(column) for column in zip(*chosen, strict=True)]
        boxes = _decoded(head, places, offsets, frame)
        boxes = boxes if proposes else _rescaled(boxes, frame)
        if (least := config.get("min_bbox_size", -1)) >= 0:
            rows = (boxes[:, 2:] - boxes[:, :2] > least).all(1).nonzero()[:, 0]
            boxes, scores, labels = boxes[rows], scores[rows], labels[rows]
        home = rpn_head if proposes else base_dense_head
        results.append(_survivors(home, boxes, scores, labels, config, config["max_per_img"]))
    return results


def _as_rois(results: list[Fields]) -> tuple[Tensor, list[int]]:
    rois = torch.cat([pad(each["bboxes"], (1, 0), value=index) for index, each in enumerate(results)])
    return rois, [each["bboxes"].shape[0] for each in results]


def _boxes(head: Any, maps: Any, proposals: list[Fields], frames: list[Frame], config: Config) -> list[Fields]:
    from mmdet.models.layers import bbox_nms

    rois, counts = _as_rois(proposals)
    outputs, results = head._bbox_forward(maps, rois), []
    parts = rois.split(counts), outputs["cls_score"].split(counts), outputs["bbox_pred"].split(counts)
    for own_rois, logits, deltas, frame in zip(*parts, frames, strict=True):
        scores = widen(logits).softmax(1)[:, :-1]
        rows, labels = (scores > config["score_thr"]).nonzero().unbind(1)
        deltas = deltas[rows] if head.bbox_head.reg_class_agnostic else deltas.unflatten(1, (-1, 4))[rows, labels]
        boxes = _decoded(head.bbox_head, own_rois[rows, 1:], deltas, frame)
        boxes = boxes if head.with_mask else _rescaled(boxes, frame)
        most = config["max_per_img"] if config["max_per_img"] > 0 else None
        results.append(_survivors(bbox_nms, boxes, scores[rows, labels], labels, config, most))
    return results


def _with_masks(head: Any, maps: Any, results: list[Fields], frames: list[Frame], threshold: float) -> list[Fields]:
    rois, counts = _as_rois(results)
    for found, logits, frame in zip(
        results, head._mask_forward(maps, rois)["mask_preds"].split(counts), frames, strict=True
    ):
        each = torch.arange(logits.shape[0], device=logits.device)
        masks = logits[:, 0] if head.mask_head.class_agnostic else logits[each, found["labels"]]
        found["bboxes"] = found["bboxes"] / frame.scale.to(found["bboxes"]).repeat(2)
        found["masks"] = paste_by_sampling(widen(masks).sigmoid(), found["bboxes"], *frame.original) >= threshold
    return results


def detect(model: Any, batch: Tensor, frames: list[Frame], configs: dict[str, Config]) -> list[Fields]:
    maps = model.extract_feat(batch)
    if "bbox_head" in configs:
        return dense(model.bbox_head, maps, frames, configs["bbox_head"], proposes=False)
    proposals, config = dense(model.rpn_head, maps, frames, configs["rpn_head"], proposes=True), configs["roi_head"]
    results = _boxes(model.roi_head, maps, proposals, frames, config)
    if model.roi_head.with_mask:
        return _with_masks(model.roi_head, maps, results, frames, config["mask_thr_binary"])
    return results


def detect_in_any(model: Any, batch: Tensor, stride: int, layout: Tensor, configs: dict[str, Config]) -> list[Fields]:
    """``layout`` has the six numbers of a ``Frame`` for each image. In a tensor they take no guards."""
    batch = with_free_sides(batch, stride)
    frames, typical = [], [typical_value(side) for side in batch.shape[2:]]
    for numbers in layout.unbind():
        sides = [as_size(numbers[i].long(), typical[i % 2]) for i in range(4)]
        frames.append(Frame(sides[:2], sides[2:], numbers[4:]))
    return detect(model, batch, frames, configs)
