"""The forms of a model that are scored side by side, each with its detections and its clock."""

import argparse
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._compat.diagnostics import graphs_compiled
from ...activation.compiling import compile
from ...deploy.thresholds import example_thresholds, find_thresholds
from ...zoo import detectors
from ..calling import as_numbers, has_rows, without_padding
from ..console import InputError, as_input_error, describe
from ..loading import OUTPUTS, load_exported
from ..models import is_own
from ..weights import Detector, library_detector, own_detector, torchvision_detector
from .annotations import Record


@dataclass
class Candidate:
    """``start`` is the time of loading, of the first call and of every call that compiled. ``seconds`` is the rest."""

    name: str
    detector: Detector
    start: float = 0.0
    seconds: float = 0.0
    is_file: bool = False
    is_warm: bool = False
    kinds: list[str] = field(default_factory=list)
    found: list[Record] = field(default_factory=list)
    not_finite: int = 0

    def detect(self, image: Tensor, path: Path) -> dict[str, Tensor]:
        graphs = graphs_compiled()
        found, seconds = self._timed(image, path)
        if self.is_warm and graphs == graphs_compiled():
            self.seconds += seconds
            return found
        self.start += seconds
        if self.is_warm:
            found, seconds = self._timed(image, path)
            self.seconds += seconds
        self.is_warm = True
        return found

    def _timed(self, image: Tensor, path: Path) -> tuple[dict[str, Tensor], float]:
        images = [image.clone()]  # A model may write into its input.
        start = time.perf_counter()
        try:
            result = self.detector.model(images)
        except Exception as error:  # each runtime has types of its own
            raise InputError(f"{self.name} cannot run on {path}: {describe(error)}") from error
        seconds = time.perf_counter() - start
        return self._detections(result), seconds

    def _detections(self, result: Any) -> dict[str, Tensor]:
        match result:
            case [dict() as found] if all(isinstance(found.get(key), Tensor) for key in OUTPUTS) and has_rows(found):
                return {key: each for key, each in without_padding(found).items() if isinstance(each, Tensor)}
        raise InputError(f"{self.name} must return a list with one dict for each image, of boxes, scores and labels")


def load_reference(arguments: argparse.Namespace, image: Tensor) -> Candidate:
    """MODEL in eager, or as it is if it is an exported file."""
    spec, weights = arguments.model, arguments.weights
    with as_input_error(detectors.DetectorError):
        if spec in detectors.detector_names():
            detector = torchvision_detector(spec, weights, image)
        elif of_a_library := library_detector(spec, weights, image):
            detector = of_a_library
        elif is_own(spec) and not os.path.exists(spec):
            detector = own_detector(spec, weights)
        else:
            if not os.path.exists(spec) and Path(spec).stem == spec:
                detectors.check_name(spec)
            if weights or arguments.bf16:
                raise InputError(f"--weights and --bf16 are not for an exported file; pass {spec} as --exported")
            return _from_file(Path(spec))
    return Candidate("eager", _trained(detector))


def load_others(arguments: argparse.Namespace, reference: Candidate, sizes: set[tuple[int, int]]) -> list[Candidate]:
    eager, others = reference.detector, []
    if not reference.is_file and (arguments.bf16 or not arguments.exported):
        sizes = {eager.resize.size_for(*size) for size in sizes} if eager.resize else sizes
        compiled = compile(eager.model, dynamic=len(sizes) > 1)
        name, model = ("compiled bf16", torch.autocast("cpu")(compiled)) if arguments.bf16 else ("compiled", compiled)
        others.append(Candidate(name, replace(eager, model=model)))
    for file in map(_from_file, arguments.exported):
        names = file.detector.categories
        if names and eager.categories and list(names) != list(eager.categories):
            raise InputError(f"{file.name} has other classes than {arguments.model}, so score each by itself")
        # A file that was written from Python says neither how its library scales pictures nor what its thresholds were.
        model, resize = file.detector.model, file.detector.resize or eager.resize
        if model.thresholds:
            model = replace(model, thresholds=_thresholds(reference) or model.thresholds)
        others.append(replace(file, detector=replace(file.detector, model=model, resize=resize)))
    return others


def _thresholds(reference: Candidate) -> Sequence[float]:
    if reference.is_file:
        return reference.detector.model.thresholds
    try:
        return as_numbers(example_thresholds(find_thresholds(reference.detector.model), torch.device("cpu")))
    except ValueError:
        return ()


def _from_file(path: Path) -> Candidate:
    start = time.perf_counter()
    detector = _trained(load_exported(path))
    return Candidate(str(path), detector, start=time.perf_counter() - start, is_file=True)


def _trained(detector: Detector) -> Detector:
    if detector.trained:
        return detector
    cause = f" (the COCO weights could not be downloaded: {detector.download_failure})" * bool(
        detector.download_failure
    )
    raise InputError(f"the mAP of {detector.title} would mean nothing{cause}; pass trained weights with --weights FILE")
