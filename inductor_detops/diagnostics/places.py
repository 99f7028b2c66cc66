"""Find the user's own line in a stack."""

import functools
import linecache
import os
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch
import torchvision

from .findings import Place
from .recording import Frame

_INSTALLED = ("site-packages", "dist-packages")
_LIBRARY_NAMES = {"numpy", "scipy", "sympy", "PIL", "triton"}
_PACKAGE = Path(__file__).parent.parent


@functools.cache
def is_library(file: str) -> bool:
    """Whether ``file`` is code that models call. torchvision's models count as models, its operators as a library."""
    if file.startswith("<"):
        return file.startswith(("<frozen", "<eval_with_key"))
    path = Path(file)
    vision = Path(torchvision.__file__).parent
    if path.is_relative_to(vision / "models"):
        return False
    if any(path.is_relative_to(root) for root in (Path(torch.__file__).parent, vision, _PACKAGE)):
        return True
    installed = [name for parent, name in zip(path.parts, path.parts[1:], strict=False) if parent in _INSTALLED]
    return installed[-1] in _LIBRARY_NAMES if installed else path.is_relative_to(sysconfig.get_path("stdlib"))


def own_frame(stack: Sequence[Frame]) -> Frame:
    """The innermost frame outside libraries. When a library's function is the model, its innermost outside torch."""
    own = [frame for frame in stack if not is_library(frame.file)]
    torch_root = Path(torch.__file__).parent
    return (own or [frame for frame in stack if not Path(frame.file).is_relative_to(torch_root)] or stack)[-1]


def place_of(frame: Frame) -> Place:
    linecache.checkcache(frame.file)
    return Place(frame.file, frame.line, frame.function, linecache.getline(frame.file, frame.line).strip())


def raised_at(error: BaseException) -> Frame | None:
    """The user's innermost frame that was running, or being traced, when ``error`` was raised."""
    summaries = [*traceback.extract_tb(error.__traceback__), *(getattr(error, "real_stack", None) or ())]
    own = [entry for entry in summaries if not is_library(entry.filename)]
    if not own:
        return None
    columns = getattr(own[-1], "colno", None), getattr(own[-1], "end_colno", None)
    return Frame(own[-1].filename, own[-1].lineno or 0, own[-1].name, columns)


def short_location(place: Place) -> str:
    """``file:line``, with the file relative to its installation folder or the working one."""
    path = Path(place.file)
    installed = [index for index, part in enumerate(path.parts) if part in _INSTALLED]
    if installed:
        path = Path(*path.parts[installed[-1] + 1 :])
    elif path.is_relative_to(os.getcwd()):
        path = path.relative_to(os.getcwd())
    return f"{path}:{place.line}"
