"""A MODEL argument that names another library's model."""

import contextlib
import sys
from pathlib import Path

from torch import Tensor

from ..integrations.entries import LibraryDetector
from ..zoo.checkpoints import DetectorError
from ..zoo.libraries import library_of, load_library_model
from ..zoo.seeded import seed_weights
from .console import InputError, describe


def library_model(spec: str, weights: Path | None, image: Tensor) -> tuple[LibraryDetector, bool] | None:
    """The detector and whether it is trained, or None for any other MODEL. Seeded weights are fit to ``image``."""
    try:
        if (library := library_of(spec)) is None:
            return None
        with contextlib.redirect_stdout(sys.stderr):
            model, trained = load_library_model(library, spec, weights)
    except DetectorError as error:
        raise InputError(str(error)) from error
    except Exception as error:  # each library has types of its own
        raise InputError(f"cannot load {spec}: {describe(error)}") from error
    return model if trained else seed_weights(model, model.resize(image) if model.resize else image), trained
