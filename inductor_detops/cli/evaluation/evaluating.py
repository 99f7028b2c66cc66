"""From the arguments to each candidate's precision. Every input is checked before the long work starts."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..calling import in_words
from ..console import InputError, progress
from . import labels, scoring
from .annotations import Annotations, read_annotations
from .bar import counted
from .candidates import Candidate, load_others, load_reference
from .pictures import load_annotated, locate


@dataclass(frozen=True)
class Outcome:
    """The first candidate is the reference. ``by_rule`` is its box mAP with each other way to read its labels."""

    annotations: Annotations
    paths: list[Path]
    mapping: labels.Mapping
    candidates: list[Candidate]
    precisions: list[dict[str, scoring.Precision]]
    by_rule: dict[str, float]
    notes: list[str]


@torch.no_grad()
def evaluate(arguments: argparse.Namespace) -> Outcome:
    everything = read_annotations(arguments.annotations)
    annotations = everything.first(arguments.limit)
    if all(each["iscrowd"] for each in annotations.objects):
        crowds = ", since COCO scores none whose iscrowd is 1" * bool(annotations.objects)
        raise InputError(
            f"the {len(annotations.pictures):,} pictures of {arguments.annotations} have no object to find{crowds}"
        )
    paths = locate(annotations.pictures, arguments.images or arguments.annotations.parent)
    pictures = list(zip(paths, annotations.pictures, strict=True))
    first = load_annotated(*pictures[0], arguments.exif)
    reference = load_reference(arguments, first)
    if arguments.max_drop is not None and reference.is_file and not arguments.exported:
        raise InputError(f"--max-drop needs something to compare; name the model, and pass --exported {reference.name}")
    mapping = labels.mapping_for(arguments.labels, reference.detector.categories, everything)
    with counted(pictures, "Checking the pictures") as each:
        for path, entry in each:
            load_annotated(path, entry, arguments.exif)
    sizes = {(entry.height, entry.width) for entry in annotations.pictures}
    candidates = [reference, *load_others(arguments, reference, sizes)]

    notes = [note for candidate in candidates for note in _warm_up(candidate, first, paths[0], annotations, arguments)]
    # Taking turns spreads any other load on the machine over all of them.
    with counted(pictures, "Detecting") as each:
        for place, (path, entry) in enumerate(each):
            picture = load_annotated(path, entry, arguments.exif)
            for candidate in candidates:
                image = candidate.detector.scaled(picture)
                found = candidate.detect(image, path)
                if not len(found["scores"]):
                    continue
                if lacking := [kind for kind in candidate.kinds if kind not in found]:
                    raise InputError(f"{candidate.name} gives {lacking[0]} for {paths[0]}, but none for {path}")
                scored = {key: found[key] for key in ("scores", "labels", *candidate.kinds)}
                records = scoring.records(scored, image.shape[1:], entry, place)
                candidate.found += records
                candidate.not_finite += len(found["scores"]) - len(records)

    with progress("Scoring"):
        precisions = [
            {kind: scoring.precision(kind, each.found, mapping, annotations, arguments.sigmas) for kind in each.kinds}
            for each in candidates
        ]
        others = {rule: other for rule, other in labels.by_number(annotations).items() if other != mapping}
        by_rule = {
            rule: scoring.precision("boxes", reference.found, other, annotations).mean for rule, other in others.items()
        }
    return Outcome(annotations, paths, mapping, candidates, precisions, by_rule, list(dict.fromkeys(notes)))


def _warm_up(
    candidate: Candidate, picture: Tensor, path: Path, annotations: Annotations, arguments: argparse.Namespace
) -> list[str]:
    """The first call, which shows what the candidate gives. Returns what a reader of its figures must know."""
    image = candidate.detector.scaled(picture)
    with progress(f"First call of {candidate.name}"):
        found = candidate.detect(image, path)
    obstacles = {
        kind: scoring.obstacle(kind, found[kind], image.shape[1:], annotations, arguments.sigmas)
        for kind in scoring.KINDS
        if kind in found
    }
    candidate.kinds = [kind for kind, obstacle in obstacles.items() if not obstacle]
    notes = [f"{kind} are not scored: {obstacle}" for kind, obstacle in obstacles.items() if obstacle]
    if "rotated_boxes" in found:
        notes.append("rotated boxes are scored without their angles, so the mAP serves only to compare the rows")
    if candidate.is_file and (thresholds := candidate.detector.model.thresholds):
        notes.append(f"{candidate.name} runs with {in_words(thresholds)}")
    return notes
