"""Small functions that break the graph. Each takes boxes, scores and labels.

A line that breaks ends in a comment that says when: ``stock``, ``enabled`` or ``both``, then the idiom if it is known.
"""

import contextlib
import logging
import math

import numpy as np
import torch
import torchvision
from torchvision.ops import box_iou, nms

log = logging.getLogger(__name__)


def early_return(boxes, scores, labels):
    keep = nms(boxes, scores, 0.5)  # breaks: stock
    if len(keep) == 0:  # breaks: enabled, empty check
        return boxes.new_zeros(0, 4)
    return boxes[keep] * 2


def numel_as_condition(boxes, scores, labels):
    kept = boxes[scores > 0.5]  # breaks: stock
    if kept.numel():  # breaks: enabled, empty check
        kept = kept.clamp(max=30)
    return kept + 1


def count_in_a_longer_condition(boxes, scores, labels):
    kept = boxes[scores > 0.5]  # breaks: stock
    found = kept.shape[0]
    if labels is None or not found:  # breaks: enabled, empty check
        return kept
    return kept * 2


def any_selected(boxes, scores, labels):
    weak = scores < 0.5
    result = boxes.clone()
    if weak.any():  # breaks: both, empty check
        result[weak] = 0
    return result


def item(boxes, scores, labels):
    best = scores.max().item()  # breaks: stock, item
    return scores / best


def float_of_a_tensor(boxes, scores, labels):
    return boxes / float(boxes.max())  # breaks: stock, item


def corners_to_python(boxes, scores, labels):
    x1, y1, x2, y2 = boxes[0].tolist()  # breaks: both, tolist
    return scores * (x2 - x1) * (y2 - y1)


def indices_to_python(boxes, scores, labels):
    return boxes[scores.argsort().tolist()] + 1  # breaks: both, tolist


def branch_on_a_score(boxes, scores, labels):
    if scores.max() > 0.5:  # breaks: both, branch on a value
        boxes = boxes * 2
    return boxes + 1


def branch_on_an_item(boxes, scores, labels):
    if scores.sum().item() < 0:  # breaks: both, branch on a value
        return boxes
    return boxes + 1


def loop_over_boxes(boxes, scores, labels):
    areas = []
    for box in boxes[scores > 0.3]:  # breaks: both, loop over detections
        x1, y1, x2, y2 = box
        areas.append((x2 - x1) * (y2 - y1))
    return torch.stack(areas).sqrt()


def loop_over_kept_indices(boxes, scores, labels):
    keep = nms(boxes, scores, 0.5)  # breaks: stock
    total = 0
    for i in keep:  # breaks: enabled, loop over detections
        total += boxes[i, 2] * scores[i]  # breaks: stock, loop over detections
    return total


def comprehension_over_positions(boxes, scores, labels):
    kept = boxes[scores > 0.3]  # breaks: stock
    return torch.stack([kept[i, 2] - kept[i, 0] for i in range(len(kept))])  # breaks: enabled, loop over detections


def nms_for_each_class(boxes, scores, labels):
    keep = []
    for label in labels.unique():  # breaks: both, loop over classes
        members = torch.where(labels == label)[0]  # breaks: stock, loop over classes
        kept = nms(boxes[members], scores[members], 0.3)  # breaks: stock, loop over classes
        keep.append(members[kept])
    return torch.cat(keep)


def best_of_each_class(boxes, scores, labels):
    best = scores.new_zeros(5)
    for label in torch.unique(labels):  # breaks: both, loop over classes
        best[label] = scores[labels == label].max()  # breaks: stock, loop over classes
    return best


def through_numpy(boxes, scores, labels):
    values = scores.detach().cpu().numpy()
    envelope = np.maximum.accumulate(values)  # breaks: both, NumPy round trip
    return torch.from_numpy(np.maximum(0.6, envelope).astype(np.float64)) * 2


def numpy_scalar(boxes, scores, labels):
    best = np.nanmax(scores.numpy())  # breaks: both, NumPy round trip
    return boxes * torch.as_tensor(best)


def greedy_nms(boxes, scores, labels):
    order = scores.argsort(descending=True)
    keep = []
    while order.numel() > 0:  # breaks: enabled, hand-written NMS
        best = order[0]
        keep.append(best)
        iou = box_iou(boxes[best][None], boxes[order[1:]])[0]  # breaks: stock, hand-written NMS
        order = order[1:][iou <= 0.3]
    return boxes[torch.stack(keep)]


def greedy_nms_in_whole_pixels(boxes, scores, labels):
    x1, y1, x2, y2 = boxes[:, 0], boxes[:, 1], boxes[:, 2], boxes[:, 3]
    areas = (x2 - x1 + 1) * (y2 - y1 + 1)
    _, order = scores.sort(descending=True)
    keep = []
    while len(order):  # breaks: enabled, hand-written NMS
        i, rest = order[:1], order[1:]
        keep.append(i.item())  # breaks: stock, hand-written NMS
        width = (torch.minimum(x2[i], x2[rest]) - torch.maximum(x1[i], x1[rest]) + 1).clamp(min=0)
        height = (torch.minimum(y2[i], y2[rest]) - torch.maximum(y1[i], y1[rest]) + 1).clamp(min=0)
        overlap = width * height / (areas[i] + areas[rest] - width * height)
        order = rest[overlap <= 0.3]
    return torch.tensor(keep)


def prints(boxes, scores, labels):
    boxes = boxes + 1
    print(f"best score {scores.max():.2f} <script>alert(1)</script> [red]é[/red]")  # breaks: both, printing
    return boxes * 2


def logs(boxes, scores, labels):
    boxes = boxes + 1
    log.warning("%d boxes", len(boxes))  # breaks: both, printing
    return boxes * 2


def _innermost(boxes):
    boxes = boxes + 1
    print("deep")  # breaks: both, printing
    return boxes * 2


def _middle(boxes):
    return _innermost(boxes - 1) / 3


def three_calls_deep(boxes, scores, labels):
    return _middle(boxes * 3) + _middle(boxes) + _innermost(boxes)


def inside_torchvision(boxes, scores, labels):
    keep = torchvision.ops.batched_nms(boxes, scores, labels, 0.5)  # breaks: stock
    return boxes[keep] + 1


@contextlib.contextmanager
def _stage():
    yield


def inside_a_context_manager(boxes, scores, labels):
    with _stage():
        boxes = boxes + 1
        if scores.sum() > 0:  # breaks: both, branch on a value
            boxes *= 2
    return boxes


def inside_a_fixed_loop(boxes, scores, labels):
    for _ in range(3):
        boxes = boxes + 1
        torch._dynamo.graph_break()  # breaks: both
    return boxes


@torch.compiler.disable
def _left_out(boxes):
    return boxes + 1


def two_separate_causes(boxes, scores, labels):
    boxes = _left_out(boxes * 2)  # breaks: both
    boxes = boxes - 1
    print("done")  # breaks: both, printing
    return boxes / 2


def number_that_python_needs(boxes, scores, labels):
    count = (scores > 0.5).sum().item()  # breaks: stock
    return boxes * math.factorial(count)  # breaks: enabled


def clean(boxes, scores, labels):
    return (boxes * scores[:, None]).sum(dim=0)


def inputs():
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(16, 2, generator=generator) * 8
    boxes = torch.cat([corners, corners + 3 + torch.rand(16, 2, generator=generator) * 4], dim=1)
    return boxes, torch.rand(16, generator=generator), torch.randint(3, (16,), generator=generator)


def finite_rows_only(boxes, scores, labels):
    valid = scores > 0.1
    if not valid.all():  # breaks: both, filter check
        boxes, scores = boxes[valid], scores[valid]  # breaks: stock
    return boxes * scores[:, None]


def at_most_five(boxes, scores, labels):
    keep = nms(boxes, scores, 0.5)  # breaks: stock
    if len(keep) > 5:  # breaks: enabled, count limit
        keep = keep[:5]
    return boxes[keep]


def with_a_time_limit(boxes, scores, labels):
    import time

    start = time.time()  # breaks: both, clock
    boxes = boxes * 2
    return boxes if start >= 0 else None
