"""Write a detector to a file that runs without this package, after checking it against eager."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core.cpu_levels import LEVELS
from .arguments import MODEL_HELP, picture_size
from .console import CheckError, InputError, as_input_error, complain, describe, progress, writing
from .staging import staged

if TYPE_CHECKING:
    from .label import Label
    from .weights import Detector

_EXAMPLE_SIZES = (480, 640), (512, 688)
# Of the other orientation, and a multiple of no stride.
_CHECK_SIZE = (501, 375)
_CHECK_DRAWINGS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add(
        "--format",
        required=True,
        choices=("pt2", "portable", "onnx"),
        help="an AOTInductor package, a program of standard PyTorch ops, or ONNX",
    )
    add("--weights", type=Path, metavar="FILE", help="a checkpoint; default: the COCO weights, or the callable's own")
    add("--image", type=Path, metavar="FILE", help="the picture for the check; default: a drawn one")
    add("--size", type=picture_size, metavar="HxW", help="for images of this size alone; default: for any size")
    add("--max-images", type=_count, metavar="N", help="for a padded batch of 1 to N images; default: for one image")
    add("--thresholds", action="store_true", help="the score and IoU thresholds and the most detections are inputs")
    add("--uint8", action="store_true", help="for pixels from 0 to 255; default: float32 from 0 to 1")
    add("--cpu", choices=LEVELS, help="a package for every CPU of this level; default: for all that this CPU has")
    add("--out", required=True, metavar="FILE")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def main(arguments: argparse.Namespace) -> int:
    import torch

    from ..activation import environment
    from ..deploy.exporting import LARGEST_SIDE, SMALLEST_SIDE
    from ..diagnostics.wording import duration
    from ..zoo.pictures import PictureError, drawn_picture, load_picture
    from .calling import as_bytes, in_words
    from .loading import require_onnx

    # Whatever can be refused is refused before the minutes that exporting takes.
    start, out = time.perf_counter(), Path(arguments.out)
    if not os.path.basename(arguments.out):
        raise InputError(f"cannot write {arguments.out}: it names a folder, but --out takes a file")
    arguments.out = out
    if arguments.format == "pt2":
        environment.check_compiler()
    if arguments.cpu:
        _check_level(arguments)
    if arguments.format == "onnx":
        require_onnx("--format onnx", "onnx", "onnxscript", "onnxruntime")
    source = arguments.model.rpartition(":")[0]
    inputs = (
        arguments.weights,
        arguments.image,
        source.endswith(".py") and source,
        os.path.isfile(arguments.model) and arguments.model,
    )
    if os.path.realpath(out) in {os.path.realpath(path) for path in inputs if path}:
        raise InputError(f"cannot write {out}: the command reads that file")
    with as_input_error(PictureError):
        given = load_picture(arguments.image) if arguments.image else None
    if given is not None and not all(SMALLEST_SIDE <= side <= LARGEST_SIDE for side in given.shape[1:]):
        raise InputError(f"cannot use {arguments.image}: each side must be {SMALLEST_SIDE} to {LARGEST_SIDE} pixels")
    if arguments.size and min(arguments.size) < SMALLEST_SIDE:
        raise InputError(f"each side of --size must be at least {SMALLEST_SIDE} pixels")
    example = drawn_picture(*next(size for size in _EXAMPLE_SIZES if given is None or size != given.shape[1:]))

    draft_name = "model.onnx" if arguments.format == "onnx" else "model.pt2"
    # The model's own printing must not end up among the results.
    with staged(out, draft_name) as draft, contextlib.redirect_stdout(sys.stderr), torch.no_grad():
        detector = _sized(_detector(arguments, example), arguments)
        label, example = _label(detector, arguments), _prepared(example, detector, arguments)
        picture, expected = _reference(detector, arguments, given)
        _write(detector, as_bytes(example) if arguments.uint8 else example, label, arguments, draft)
        agreement, *others = _check(draft, detector, [picture, example], expected, out)

    print(detector.title)
    print(f"  file     {out}, {out.stat().st_size / 1e6:.1f} MB, made in {duration(time.perf_counter() - start)}")
    if arguments.size:
        print(f"  size     for images of {arguments.size[0]}x{arguments.size[1]} pixels alone")
    if arguments.format == "pt2":
        print(f"  cpu      for {arguments.cpu or 'CPUs that have all the instructions of this one; see --cpu'}")
    if arguments.max_images or arguments.uint8:
        images = (
            f"a padded batch of 1 to {label.max_images} images and their sizes" if label.max_images else "one image"
        )
        print(f"  takes    {images}, in {'uint8' if arguments.uint8 else 'float32'}")
    if label.thresholds:
        print(f"  inputs   {in_words(label.thresholds)} are the model's own")
    print(f"  checked  on {arguments.image or 'a drawn picture'} ({picture.shape[2]}x{picture.shape[1]})")
    print(f"  eager    {agreement}")
    if others:
        calls = [f"on a batch of {label.max_images}"] * (label.max_images > 1)
        calls += ["with each threshold changed"] * bool(label.thresholds)
        print(f"           and {' and '.join(calls)}")
    return 0


def _check_level(arguments: argparse.Namespace) -> None:
    from ..activation.stated_cpu import check_builder, runs_here

    if arguments.format != "pt2":
        raise InputError(f"--cpu is for --format pt2; a file of --format {arguments.format} runs on any CPU")
    with as_input_error(RuntimeError):
        check_builder(arguments.cpu)
    if not runs_here(arguments.cpu):
        raise InputError(
            f"this CPU cannot run a package for {arguments.cpu}, so the file could not be checked; "
            "build it from Python, with inductor_detops.export(cpu=...)"
        )


def _detector(arguments: argparse.Namespace, example: Any) -> "Detector":
    from ..zoo.checkpoints import DetectorError
    from .loading import is_untrained
    from .models import is_own
    from .weights import library_detector, own_detector, torchvision_detector

    if detector := library_detector(arguments.model, arguments.weights, example):
        if not detector.trained and arguments.out.exists() and not is_untrained(arguments.out):
            raise InputError(f"untrained weights shall not replace {arguments.out}; pass --weights FILE")
        return detector
    with as_input_error(DetectorError):
        if is_own(arguments.model):
            return own_detector(arguments.model, arguments.weights)
        detector = torchvision_detector(arguments.model, arguments.weights, example)
    if not detector.trained:
        failure = f"the COCO weights could not be downloaded ({detector.download_failure})"
        if arguments.out.exists() and not is_untrained(arguments.out):
            raise InputError(f"{failure}, and untrained ones shall not replace {arguments.out}; pass --weights FILE")
        complain(f"{failure}, so the file gets untrained ones and its detections mean nothing; pass --weights FILE")
    return detector


def _sized(detector: "Detector", arguments: argparse.Namespace) -> "Detector":
    """A model that exports for one size alone gets the one to which its library scales every picture, if any."""
    from ..integrations.entries import Resize

    if getattr(detector.model, "needs_fixed_size", False) and not arguments.size:
        if not detector.resize or detector.resize.keeps_ratio:
            raise InputError(f"{arguments.model} can be exported for one size of image only; pass --size HxW")
        arguments.size = detector.resize[:2]
    return replace(detector, resize=Resize(arguments.size[0], arguments.size[1], False)) if arguments.size else detector


def _label(detector: "Detector", arguments: argparse.Namespace) -> "Label":
    import torch

    from ..deploy.thresholds import example_thresholds, find_thresholds
    from .calling import as_numbers
    from .label import Label

    label = Label(detector.title, detector.categories, detector.trained, resize=detector.resize or ())
    if arguments.thresholds:
        with as_input_error(ValueError):
            found = find_thresholds(detector.model)
        label = replace(label, thresholds=as_numbers(example_thresholds(found, torch.device("cpu"))))
    return replace(label, max_images=arguments.max_images or 0)


def _prepared(picture: Any, detector: "Detector", arguments: argparse.Namespace) -> Any:
    """For a file that takes bytes, eager gets the values that those stand for."""
    from .calling import as_bytes

    return as_bytes(detector.scaled(picture)) / 255 if arguments.uint8 else detector.scaled(picture)


def _reference(detector: "Detector", arguments: argparse.Namespace, given: Any) -> tuple[Any, Any]:
    """The second picture, and what eager finds in it. With no detections, any file would pass the check."""
    from ..zoo.pictures import drawn_picture
    from .models import guarded

    drawn = (drawn_picture(*_CHECK_SIZE, seed=1 + index) for index in range(_CHECK_DRAWINGS))
    with progress("Running it in eager"):
        for picture in (_prepared(each, detector, arguments) for each in (drawn if given is None else [given])):
            result = guarded(
                f"{arguments.model} fails when called as model([image])", partial(detector.model, [picture.clone()])
            )
            if len((found := _detections(result, arguments.model))["boxes"]):
                return picture, found
    where = arguments.image or f"any of {_CHECK_DRAWINGS} drawn pictures"
    raise InputError(
        f"{arguments.model} finds nothing in {where}, so the file could not be checked; "
        "pass --image FILE with a picture in which it finds something"
    )


def _detections(result: Any, name: str) -> Any:
    from torch import Tensor

    from .loading import OUTPUTS

    match result:
        case [dict() as found] if found.keys() >= OUTPUTS:
            lengths = {value.shape[:1] if isinstance(value, Tensor) else () for value in found.values()}
            if len(lengths) == 1 and all(lengths):
                return found
    raise InputError(
        f"{name} must return a list with one dict for each image, of boxes, scores, labels and any other tensors "
        "with one row a detection; export other models with inductor_detops.export()"
    )


@contextlib.contextmanager
def _step(failure: str, out: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise CheckError(f"{failure}: {describe(error)}; {_untouched(out)}") from error


@contextlib.contextmanager
def _saving(out: Path, draft: Path) -> Iterator[None]:
    """A compiler writes other files too, such as its cache. A failure there is not the fault of ``out``."""
    try:
        yield
    except OSError as error:
        if error.filename and not Path(str(error.filename)).is_relative_to(draft.parent):
            raise
        with writing(out):
            raise


def _untouched(out: Path) -> str:
    return f"{out} is as it was" if out.exists() else f"{out} was not written"


def _write(detector: "Detector", example: Any, label: "Label", arguments: argparse.Namespace, draft: Path) -> None:
    from ..deploy.exporting import export
    from .saving import WRITERS

    with (
        _step(f"{arguments.model} does not export (detops explain --export shows where)", arguments.out),
        progress(f"Exporting {arguments.model}"),
    ):
        options = {name: getattr(arguments, name) for name in ("max_images", "thresholds", "cpu")}
        program = export(detector.model, [example], fixed_size=bool(arguments.size), **options)
    with (
        _step(f"{arguments.model} cannot be written as {arguments.format}", arguments.out),
        _saving(arguments.out, draft),
    ):
        WRITERS[arguments.format](program, label, draft)


def _check(draft: Path, detector: "Detector", pictures: list[Any], expected: Any, out: Path) -> list[Any]:
    from .checking import comparisons
    from .loading import load_exported

    try:
        with progress("Loading the file and checking it against eager"):
            compared = list(comparisons(load_exported(draft).model, detector.model, pictures, expected))
    except Exception as error:
        raise CheckError(
            f"the new file does not run on a second picture: {describe(error)}; {_untouched(out)}"
        ) from error
    for call, agreement in compared:
        if not agreement.agrees:
            raise CheckError(f"{call} the new file {agreement}; {_untouched(out)}")
    return [agreement for _, agreement in compared]
