"""Compile a torchvision detector, run it on pictures and draw what it finds."""

import argparse
import contextlib
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .console import as_input_error, check_writable, progress, writing

_DOWNLOAD_TIMEOUT = 20.0
_MOST_RUNS = 3
_ENOUGH_SECONDS = 10.0
_UNTRAINED_DRAWN = 10


@dataclass(frozen=True)
class _Detector:
    model: Any
    categories: Sequence[str] = ()
    trained: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE")
    parser.add_argument("--model", default="maskrcnn_resnet50_fpn", metavar="NAME", help="default: %(default)s")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="a checkpoint; default: the COCO weights")
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--min-score", type=_score, metavar="S", help="draw detections from this score; default: 0.5")


def main(arguments: argparse.Namespace) -> int:
    import torch

    from .._compat.diagnostics import graphs_compiled
    from ..activation import enable
    from ..diagnostics.wording import count, duration
    from ..zoo import detectors
    from ..zoo.agreement import compare_detections
    from ..zoo.pictures import PictureError, load_picture
    from .drawing import draw

    # Every input is checked before the minutes that compiling takes.
    with as_input_error(PictureError, detectors.DetectorError):
        detectors.check_name(arguments.model)
        sizes = {load_picture(path).shape for path in arguments.images}
        check_writable(arguments.out, folder=True)
        detector = _load(arguments.model, arguments.weights, load_picture(arguments.images[0]))
    with writing(arguments.out):
        arguments.out.mkdir(parents=True, exist_ok=True)

    all_agree = True
    with enable(), torch.no_grad():
        # Pictures of one size get code for just that size, which is the fastest. Otherwise one graph serves them all.
        compiled = torch.compile(detector.model, dynamic=len(sizes) > 1)
        for path, target in zip(arguments.images, output_paths(arguments.images, arguments.out), strict=True):
            with as_input_error(PictureError):
                image = load_picture(path)
            graphs, start = graphs_compiled(), time.perf_counter()
            with progress(f"Compiling {arguments.model} for {path.name}"):
                (found,) = compiled([image])
            graphs, first_seconds = graphs_compiled() - graphs, time.perf_counter() - start
            with progress("Timing it against eager"):
                (expected,) = detector.model([image])
                eager_seconds, seconds = _time_in_turn([detector.model, compiled], image)
            agreement = compare_detections(expected, found)
            all_agree &= agreement.agrees

            scores = found["scores"]
            if arguments.min_score is None and not detector.trained:
                drawn = scores.argsort(descending=True, stable=True)[:_UNTRAINED_DRAWN]
            else:
                drawn = torch.where(scores >= (0.5 if arguments.min_score is None else arguments.min_score))[0]
            notice = None if detector.trained else "Untrained weights: these detections mean nothing"
            picture = draw(image, {key: value[drawn] for key, value in found.items()}, detector.categories, notice)
            with writing(target):
                picture.save(target)

            compiling = f"{graphs}, compiled in {duration(max(first_seconds - seconds, 0))}"
            print(f"{path} ({image.shape[2]}x{image.shape[1]})")
            print(f"  graphs   {compiling if graphs else 'none new'}")
            print(f"  time     {duration(seconds)}, eager {duration(eager_seconds)}: {eager_seconds / seconds:.2f}x")
            print(f"  eager    {agreement}")
            print(f"  picture  {target}, with {len(drawn)} of {count(len(scores), 'detection')}", flush=True)
    return 0 if all_agree else 1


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


def _load(name: str, weights: Path | None, image: Any) -> _Detector:
    from ..zoo import detectors
    from ..zoo.seeded import seed_weights

    if weights is not None:
        model = detectors.load_checkpoint(name, weights)
        print(f"{name} with the weights in {weights}")
        return _Detector(model, detectors.coco_categories(name) if detectors.is_coco_file(name, weights) else ())
    # torch downloads with no time limit, which behind some firewalls means for ever.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            model = detectors.load_coco(name, progress=sys.stderr.isatty())
    except detectors.DownloadError as error:
        print(f"The COCO weights could not be downloaded: {error}")
        print(f"{name} with seeded, untrained weights: times and agreement are real, the detections mean nothing.")
        print("Pass --weights FILE to use trained ones.", flush=True)
        return _Detector(seed_weights(detectors.build_detector(name), image), trained=False)
    finally:
        socket.setdefaulttimeout(timeout)
    print(f"{name} with torchvision's COCO weights")
    return _Detector(model, detectors.coco_categories(name))


def _time_in_turn(models: Sequence[Callable[..., Any]], image: Any) -> list[float]:
    """The median time of each. Taking turns spreads any other load on the machine over all of them."""
    times: list[list[float]] = [[] for _ in models]
    while len(times[0]) < _MOST_RUNS and sum(map(sum, times)) < _ENOUGH_SECONDS:
        for model, seconds in zip(models, times, strict=True):
            start = time.perf_counter()
            model([image])
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in times]
