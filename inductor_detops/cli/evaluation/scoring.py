"""Detections as COCO's records, and their average precision by faster-coco-eval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask
from torch import Tensor

from .annotations import Annotations, Entry, Record
from .labels import Mapping

# For each output of a model, the scorer's name for it and the field of a record.
KINDS = {"boxes": ("bbox", "bbox"), "masks": ("segm", "segmentation"), "keypoints": ("keypoints", "keypoints")}
_PERSON = 17  # The keypoints for which COCO gives the spreads.


class Precision(NamedTuple):
    mean: float
    at_half: float


def obstacle(
    kind: str, found: Tensor, size: Sequence[int], annotations: Annotations, sigmas: Sequence[float] | None
) -> str | None:
    """Why this output, for an input of ``size``, cannot be scored."""
    objects, shape = annotations.objects, list(found.shape[1:])
    if kind == "masks":
        if shape not in ([*size], [1, *size]):
            return f"each is {shape}, and not of the picture's size"
        if lacking := sum("segmentation" not in each for each in objects):
            return f"{lacking:,} of {len(objects):,} objects have no segmentation"
    if kind == "keypoints":
        counts = {len(each["keypoints"]) // 3 for each in objects if "keypoints" in each}
        if not any(each.get("num_keypoints") and not each["iscrowd"] for each in objects):
            return "no object has any"
        if len(shape) != 2 or shape[1] < 2 or counts != {shape[0]}:
            return f"each detection has {shape}, but the objects have {' or '.join(map(str, sorted(counts)))}"
        if (len(sigmas) if sigmas else _PERSON) not in (1, shape[0]):
            return f"pass --sigmas with a spread for each of the {shape[0]}, or one for all"
    return None


def records(found: dict[str, Tensor], size: Sequence[int], entry: Entry, place: int) -> list[Record]:
    """In the picture's pixels, given an input of ``size``. A detection with a number that is not finite is left out."""
    scale = torch.tensor([entry.width / size[1], entry.height / size[0]], dtype=torch.float64)
    corners = found["boxes"].double().view(-1, 2, 2) * scale
    fields = {"bbox": torch.cat([corners[:, 0], corners[:, 1] - corners[:, 0]], 1), "score": found["scores"][:, None]}
    if "keypoints" in found:
        fields["keypoints"] = F.pad(found["keypoints"][:, :, :2] * scale, (0, 1), value=1).flatten(1)
    finite = torch.cat(list(fields.values()), 1).isfinite().all(1)
    columns = {key: values[finite].squeeze(1).tolist() for key, values in fields.items()}
    columns["label"] = found["labels"][finite].long().tolist()
    if "masks" in found:
        columns["segmentation"] = [_encoded(found["masks"][row], entry) for row in finite.nonzero()[:, 0]]
    return [dict(zip(columns, row, strict=True), image_id=place) for row in zip(*columns.values(), strict=True)]


def _encoded(plane: Tensor, entry: Entry) -> Record:
    plane = plane.reshape(1, 1, *plane.shape[-2:]).float()
    if plane.shape[2:] != (entry.height, entry.width):
        plane = F.interpolate(plane, (entry.height, entry.width), mode="bilinear")
    return mask.encode(np.asfortranarray((plane[0, 0] > 0.5).numpy(), np.uint8))


def precision(
    kind: str,
    found: Sequence[Record],
    mapping: Mapping,
    annotations: Annotations,
    sigmas: Sequence[float] | None = None,
) -> Precision:
    measure, field = KINDS[kind]
    results = [
        {
            field: each[field],
            "score": each["score"],
            "image_id": each["image_id"],
            "category_id": mapping[each["label"]],
        }
        for each in found
        if each["label"] in mapping
    ]
    if not results:
        return Precision(0.0, 0.0)
    blank: Record = {}
    if kind == "keypoints":
        blank = {"keypoints": [0.0] * len(results[0][field]), "num_keypoints": 0}
        sigmas = list(np.broadcast_to(sigmas, len(blank[field]) // 3)) if sigmas else None
    truth = COCO(
        {
            "images": [{"id": place, **entry._asdict()} for place, entry in enumerate(annotations.pictures)],
            "categories": [{"id": each, "name": name} for each, name in annotations.categories.items()],
            "annotations": [blank | each for each in annotations.objects],  # The scorer writes into them.
        }
    )
    evaluation = COCOeval_faster(truth, truth.loadRes(results), measure, kpt_oks_sigmas=sigmas)
    evaluation.run()
    return Precision(*map(float, evaluation.stats[:2]))
