"""Turn a MODEL argument into a model, and the pictures of ``detops explain`` into its inputs."""

import argparse
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..diagnostics.explaining import Subject
from ..diagnostics.places import raised_at
from ..zoo import detectors
from ..zoo.pictures import PictureError, load_picture
from ..zoo.seeded import seed_weights
from .console import InputError, as_input_error
from .libraries import library_model

_DEFAULT_SIZE = (480, 640)


@dataclass(frozen=True)
class Workload:
    model: Callable[..., Any]
    inputs: list[tuple[Any, ...]]


def is_own(spec: str) -> bool:
    """Whether MODEL names the user's code, and not one of torchvision's detectors."""
    if spec.endswith(".py"):
        raise InputError(f"name the callable in {spec} too, as in {spec}:build_model")
    return ":" in spec


def load_workload(arguments: argparse.Namespace) -> Workload:
    images = _images(arguments.image, arguments.size)
    given = None
    if loaded := library_model(arguments.model, arguments.weights, images[0]):
        if arguments.train:
            raise InputError("--train is for torchvision's detectors and for callables; name a function that builds it")
        resize = None if arguments.size else loaded[0].resize
        return Workload(loaded[0], [([resize(image) if resize else image],) for image in images])
    if is_own(arguments.model):
        if arguments.weights:
            raise InputError("--weights is for torchvision's detectors; let your callable load its own")
        model, given = own_model(arguments.model)
    else:
        model = _torchvision_model(arguments, images[0])
    if isinstance(model, nn.Module):
        model.train(arguments.train)
    if given is not None:
        if arguments.image or arguments.size:
            raise InputError(f"{arguments.model} returns its own arguments, so --image and --size do not apply")
        return Workload(model, [given])

    def inputs(wrap: Callable[[torch.Tensor], Any]) -> list[tuple[Any, ...]]:
        with_targets = arguments.train and _accepts(model, 2)
        return [(wrap(image), [_target(image, model)]) if with_targets else (wrap(image),) for image in images]

    # torchvision's detectors take a list of pictures, most others a batch. If neither runs, the report shows why.
    as_list, as_batch = inputs(lambda image: [image]), inputs(lambda image: image[None])
    if is_own(arguments.model) and (list_error := _error_of(model, as_list[0])):
        batch_error = _error_of(model, as_batch[0])
        wants_tensor = isinstance(list_error, TypeError | AttributeError) and "list" in str(list_error)
        if batch_error is None or wants_tensor:
            return Workload(model, as_batch)
    return Workload(model, as_list)


def _error_of(model: Callable[..., Any], args: tuple[Any, ...]) -> Exception | None:
    try:
        with torch.no_grad():
            Subject(model, [args], {}).run_eagerly()
    except Exception as error:
        return error
    return None


def _torchvision_model(arguments: argparse.Namespace, image: torch.Tensor) -> nn.Module:
    options = {}
    # Left alone, the detector would scale any picture back to its usual size. SSD has only the one.
    if arguments.size and not arguments.model.startswith("ssd"):
        options = {"min_size": min(arguments.size[0]), "max_size": max(arguments.size[0])}
    with as_input_error(detectors.DetectorError):
        if arguments.weights:
            return detectors.load_checkpoint(arguments.model, arguments.weights, **options)
        return seed_weights(detectors.build_detector(arguments.model, **options), image)


def own_model(spec: str, **offered: Any) -> tuple[Callable[..., Any], tuple[Any, ...] | None]:
    """The model that ``spec`` names or builds, and its arguments if the builder gives them.

    A builder is passed those of ``offered`` that it has a parameter for.
    """
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise InputError(f"MODEL must be a detector's name, module:callable or file.py:callable, not {spec!r}")
    module = guarded(f"cannot import {source}", lambda: _import(source))
    try:
        named: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{source} defines no {name!r}") from None
    if not callable(named):
        raise InputError(f"{spec} is of type {type(named).__name__}, not a model or a function")
    is_class = isinstance(named, type)
    if offered and not isinstance(named, nn.Module):
        named = functools.partial(named, **{key: offered[key] for key in _parameters(named) if key in offered})
    if is_class and not _accepts(named, 0):
        raise InputError(f"{spec} needs arguments to be built; name a function that builds it")
    if isinstance(named, nn.Module) or not _accepts(named, 0):
        return named, None
    match guarded(f"{spec} failed", named):
        case (model, tuple() as args) if callable(model):
            return model, args
        case (model, argument) if callable(model):
            return model, (argument,)
        case model if callable(model):
            return model, None
        case other:
            raise InputError(f"{spec} returned {type(other).__name__}, not a model or a pair (model, arguments)")


def guarded(what: str, action: Callable[[], Any]) -> Any:
    try:
        return action()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frame = raised_at(error)
        place = f" ({Path(frame.file).name}:{frame.line})" if frame else ""
        raise InputError(f"{what}: {type(error).__name__}: {error}{place}") from error


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"cannot import {source}: no such file")
    name = path.stem.replace(".", "_")
    while name in sys.modules:  # a file called types.py must not replace that module
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    # Dynamo looks a function's module up by name, and the file may import its neighbours.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path[:0] = [str(path.parent), os.getcwd()]
    spec.loader.exec_module(module)
    return module


def _parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):
        return []


def _accepts(fn: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def _images(paths: Sequence[Path], sizes: Sequence[tuple[int, int]]) -> list[torch.Tensor]:
    """Each picture at each size. With no picture, smooth seeded noise stands in."""
    with as_input_error(PictureError):
        pictures = [load_picture(path) for path in paths]
    if not pictures:
        pictures = [torch.rand(3, 24, 32, generator=torch.Generator().manual_seed(0))]
        sizes = sizes or [_DEFAULT_SIZE]
    return [
        F.interpolate(picture[None], size, mode="bilinear", antialias=True)[0] for picture in pictures for size in sizes
    ] or pictures


def _target(image: torch.Tensor, model: Any) -> dict[str, torch.Tensor]:
    """Two objects, with masks and keypoints where the model has those heads."""
    height, width = image.shape[1:]
    boxes = torch.tensor([[0.1, 0.1, 0.5, 0.6], [0.4, 0.3, 0.9, 0.9]]) * torch.tensor([width, height] * 2)
    target = {"boxes": boxes, "labels": torch.ones(2, dtype=torch.int64)}
    heads = getattr(model, "roi_heads", None)
    if getattr(heads, "mask_predictor", None) is not None:
        target["masks"] = torch.zeros(2, height, width, dtype=torch.uint8)
        for mask, (x1, y1, x2, y2) in zip(target["masks"], boxes.long().tolist(), strict=True):
            mask[y1:y2, x1:x2] = 1
    if (predictor := getattr(heads, "keypoint_predictor", None)) is not None:
        along = torch.linspace(0.1, 0.9, predictor.out_channels)[:, None]
        target["keypoints"] = F.pad(torch.lerp(boxes[:, None, :2], boxes[:, None, 2:], along), (0, 1), value=1.0)
    return target
