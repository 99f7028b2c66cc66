"""A detector with the best weights that can be had: a checkpoint's, the COCO ones, or seeded ones."""

import contextlib
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..integrations.entries import Resize
from ..zoo import checkpoints, detectors
from ..zoo.seeded import seed_weights
from .console import InputError
from .libraries import library_model
from .models import own_model

_DOWNLOAD_TIMEOUT = 20.0


@dataclass(frozen=True)
class Detector:
    """``title`` names the model and its weights. ``categories`` are the names of its classes, if they are known."""

    model: Any
    title: str
    categories: Sequence[str] = ()
    trained: bool = True
    download_failure: str | None = None
    resize: Resize | None = None  # For a model that does not scale pictures itself.

    def scaled(self, image: Tensor) -> Tensor:
        return self.resize(image) if self.resize else image


def library_detector(spec: str, weights: Path | None, image: Tensor) -> Detector | None:
    if (loaded := library_model(spec, weights, image)) is None:
        return None
    model, trained = loaded
    source = f"the weights in {weights}" if weights else "its own weights" if trained else "seeded, untrained weights"
    return Detector(model, f"{spec} with {source}", model.categories, trained, resize=model.resize)


def torchvision_detector(name: str, weights: Path | None, image: Tensor) -> Detector:
    """``image`` is what seeded weights are scaled on, should it come to that."""
    if weights is not None:
        categories = detectors.coco_categories(name) if detectors.is_coco_file(name, weights) else ()
        return Detector(detectors.load_checkpoint(name, weights), f"{name} with the weights in {weights}", categories)
    # torch downloads with no time limit, which behind some firewalls means for ever.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            model = detectors.load_coco(name, progress=sys.stderr.isatty())
    except detectors.DownloadError as error:
        model = seed_weights(detectors.build_detector(name), image)
        return Detector(model, f"{name} with seeded, untrained weights", trained=False, download_failure=str(error))
    finally:
        socket.setdefaulttimeout(timeout)
    return Detector(model, f"{name} with torchvision's COCO weights", detectors.coco_categories(name))


def own_detector(spec: str, weights: Path | None) -> Detector:
    """A builder with a parameter ``num_classes`` or ``num_keypoints`` gets the checkpoint's."""
    state = None if weights is None else checkpoints.read_state(weights)
    model, _ = own_model(spec, **checkpoints.counts_in(checkpoints.part_with_heads(state or {}, str(weights))))
    if not isinstance(model, nn.Module):
        raise InputError(f"{spec} is neither a torch.nn.Module nor a function that builds one with no arguments")
    if state is None:
        return Detector(model.eval(), f"{spec} with the weights that it was built with")
    checkpoints.load_state(model, state, str(weights), spec)
    return Detector(model.eval(), f"{spec} with the weights in {weights}")
