"""Run a detector, compiled, or an exported one on pictures and draw what it finds."""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .console import InputError, as_input_error, check_writable, describe, progress, writing

if TYPE_CHECKING:
    from .weights import Detector

_MOST_RUNS = 3
_ENOUGH_SECONDS = 10.0
_UNTRAINED_DRAWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE")
    add(
        "--model",
        default="maskrcnn_resnet50_fpn",
        help="a torchvision detector's name, another library's model, or an exported file; default: %(default)s",
    )
    add("--weights", type=Path, metavar="FILE", help="a checkpoint; default: the COCO weights")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="default: %(default)s")
    add("--min-score", type=_score, metavar="S", help="draw detections from this score; default: 0.5")


def main(arguments: argparse.Namespace) -> int:
    import torch

    from ..zoo import detectors
    from ..zoo.pictures import PictureError, load_picture
    from .weights import library_detector, torchvision_detector

    # Every input is checked before the minutes that compiling takes.
    is_file = arguments.model not in detectors.detector_names() and _looks_like_a_file(arguments.model)
    for path in arguments.images:
        if path.suffix in (".pt2", ".onnx"):
            raise InputError(f"{path} is not a picture; to run it, pass --model {path}")
    with as_input_error(PictureError, detectors.DetectorError):
        if not is_file:
            detectors.check_name(arguments.model)
        sizes = {tuple(load_picture(path).shape[1:]) for path in arguments.images}
        check_writable(arguments.out, folder=True)
        first = load_picture(arguments.images[0])
        if not is_file:
            detector = torchvision_detector(arguments.model, arguments.weights, first)
        elif of_a_library := library_detector(arguments.model, arguments.weights, first):
            detector, is_file = of_a_library, False
        else:
            detector = _from_file(Path(arguments.model), arguments.weights)
    sizes = {detector.resize.size_for(*size) for size in sizes} if detector.resize else sizes
    if detector.download_failure:
        print(f"The COCO weights could not be downloaded: {detector.download_failure}")
        print(f"{detector.title}: times and agreement are real, the detections mean nothing.")
        print("Pass --weights FILE to use trained ones.", flush=True)
    else:
        print(detector.title, flush=True)
    with writing(arguments.out):
        arguments.out.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        return _run_file(detector, arguments) if is_file else _run_compiled(detector, arguments, len(sizes) > 1)


def _looks_like_a_file(model: str) -> bool:
    return os.path.exists(model) or bool(os.path.splitext(model)[1] or os.path.dirname(model))


def _from_file(path: Path, weights: Path | None) -> "Detector":
    from .loading import load_exported

    if weights is not None:
        raise InputError(f"--weights is for torchvision's detectors; {path} holds its own")
    return load_exported(path)


def _pictures(arguments: argparse.Namespace) -> Iterator[tuple[Path, Any, Path]]:
    """Each input's path, its pixels, and where its drawing goes."""
    from ..zoo.pictures import PictureError, load_picture

    for path, target in zip(arguments.images, output_paths(arguments.images, arguments.out), strict=True):
        with as_input_error(PictureError):
            image = load_picture(path)
        yield path, image, target


def _run_file(detector: "Detector", arguments: argparse.Namespace) -> int:
    from ..diagnostics.wording import duration
    from .calling import has_rows

    for path, picture, target in _pictures(arguments):
        image = detector.scaled(picture)
        with progress(f"Running {arguments.model} on {path.name}"):
            try:
                (found,) = detector.model([image])
            except Exception as error:  # each runtime has types of its own
                raise InputError(f"{arguments.model} cannot run on {path}: {describe(error)}") from error
            if not has_rows(found):
                shapes = ", ".join(f"{key} {list(found[key].shape)}" for key in ("boxes", "scores", "labels"))
                raise InputError(f"{arguments.model} gives {shapes}, but drawing needs [N, 4], [N] and [N]")
            (seconds,) = _time_in_turn([detector.model], image)
        drawing = _save_drawing(detector, picture, found, arguments.min_score, target)
        _report(path, picture, time=duration(seconds), picture=drawing)
    return 0


def _run_compiled(detector: "Detector", arguments: argparse.Namespace, dynamic: bool) -> int:
    from .._compat.diagnostics import graphs_compiled
    from ..activation.compiling import compile
    from ..diagnostics.wording import duration
    from ..zoo.agreement import compare_detections

    all_agree = True
    # Pictures of one size get code for just that size, which is the fastest. Otherwise one graph serves them all.
    compiled = compile(detector.model, dynamic=dynamic)
    for path, picture, target in _pictures(arguments):
        image = detector.scaled(picture)
        graphs, start = graphs_compiled(), time.perf_counter()
        with progress(f"Compiling {arguments.model} for {path.name}"):
            (found,) = compiled([image])
        graphs, first_seconds = graphs_compiled() - graphs, time.perf_counter() - start
        with progress("Timing it against eager"):
            (expected,) = detector.model([image])
            eager_seconds, seconds = _time_in_turn([detector.model, compiled], image)
        agreement = compare_detections(expected, found, crops_masks=getattr(detector.model, "crops_masks", False))
        all_agree &= agreement.agrees
        compiling = f"{graphs}, compiled in {duration(max(first_seconds - seconds, 0))}"
        _report(
            path,
            picture,
            graphs=compiling if graphs else "none new",
            time=f"{duration(seconds)}, eager {duration(eager_seconds)}: {eager_seconds / seconds:.2f}x",
            eager=str(agreement),
            picture=_save_drawing(detector, picture, found, arguments.min_score, target),
        )
    return 0 if all_agree else 1


def _report(path: Path, image: Any, **lines: str) -> None:
    print(f"{path} ({image.shape[2]}x{image.shape[1]})")
    for name, text in lines.items():
        print(f"  {name:9}{text}", flush=True)


def _save_drawing(detector: "Detector", image: Any, found: Any, min_score: float | None, target: Path) -> str:
    from ..diagnostics.wording import count
    from .drawing import draw

    scores = found["scores"]
    if min_score is None and not detector.trained:
        drawn = scores.argsort(descending=True, stable=True)[:_UNTRAINED_DRAWN]
    else:
        drawn = (scores >= (0.5 if min_score is None else min_score)).nonzero()[:, 0]
    notice = None if detector.trained else "Untrained weights: these detections mean nothing"
    shown = {key: found[key][drawn] for key in ("boxes", "scores", "labels", "masks", "keypoints") if key in found}
    picture = draw(detector.scaled(image), shown, detector.categories, notice).resize(tuple(image.shape[1:])[::-1])
    with writing(target):
        picture.save(target)
    return f"{target}, with {len(drawn)} of {count(len(scores), 'detection')}"


def output_paths(images: Sequence[Path], folder: Path) -> list[Path]:
    """A file for each image that is neither an input nor another's output, even where names ignore case."""
    taken = {os.path.realpath(path).casefold() for path in images}
    paths = []
    for image in images:
        path, copy = folder / f"{image.stem}.detections.png", 1
        while os.path.realpath(path).casefold() in taken:
            copy += 1
            path = folder / f"{image.stem}-{copy}.detections.png"
        taken.add(os.path.realpath(path).casefold())
        paths.append(path)
    return paths


def _score(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, not {text!r}")


def _time_in_turn(models: Sequence[Callable[..., Any]], image: Any) -> list[float]:
    """The median time of each. Taking turns spreads any other load on the machine over all of them."""
    times: list[list[float]] = [[] for _ in models]
    while len(times[0]) < _MOST_RUNS and sum(map(sum, times)) < _ENOUGH_SECONDS:
        for model, seconds in zip(models, times, strict=True):
            start = time.perf_counter()
            model([image])
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in times]
