"""How a library's model is entered, where that is not a call that ``torch.compile`` and ``export`` can take as it is.

Both tables go by the name of a class, so they import no library.
"""

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

Compile = Callable[[Any], Any]  # `inductor_detops.compile`, with the caller's options.
Entry = TypeVar("Entry", bound=Callable[..., Any])
Detections = dict[str, Tensor]


class Resize(NamedTuple):
    """How a library's own pipeline scales a picture: to this height and width, or to fit this short and long side."""

    first: int
    second: int
    keeps_ratio: bool

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        if not self.keeps_ratio:
            return self.first, self.second
        scale = min(self.first / min(height, width), self.second / max(height, width))
        return max(int(height * scale + 0.5), 1), max(int(width * scale + 0.5), 1)

    def __call__(self, image: Tensor) -> Tensor:
        size = self.size_for(*image.shape[1:])
        return nn.functional.interpolate(image[None], size, mode="bilinear", antialias=True)[0]


class LibraryDetector(nn.Module):
    """A library's model, called as torchvision's detectors are, but for the resizing.

    It takes a list of RGB images in [0, 1], and normalises and pads them as its library does. For each it returns
    ``boxes`` in that image's pixels, ``scores`` and ``labels``, and ``masks`` or ``keypoints`` if it has them.
    """

    categories: Sequence[str] = ()
    resize: Resize | None = None
    needs_strict_export = False  # Only Dynamo can trace `len()` of a number of rows that depends on data.
    needs_fixed_size = False
    crops_masks = False  # To their boxes, as `compare_detections` must know.


def for_one_model(function: Any) -> Callable[..., Any]:
    """A copy to compile. Dynamo keeps graphs, their limit and the sizes that it has seen by a function's code."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)


_COMPILERS: dict[str, Callable[[Any, Compile], Any]] = {}
_DETECTORS: dict[str, Callable[[Any], LibraryDetector]] = {}


def _registers(table: dict[str, Any], *classes: str) -> Callable[[Entry], Entry]:
    def register(entry: Entry) -> Entry:
        table.update(dict.fromkeys(classes, entry))
        return entry

    return register


def compiles(*classes: str) -> Callable[[Entry], Entry]:
    """For ``function(model, compile)``, whose result ``inductor_detops.compile(model)`` returns."""
    return _registers(_COMPILERS, *classes)


def adapts(*classes: str) -> Callable[[Entry], Entry]:
    """For what makes a ``LibraryDetector`` of such a model."""
    return _registers(_DETECTORS, *classes)


def _entry(table: dict[str, Any], model: Any) -> tuple[Any, Any]:
    """The nearest of the model's classes that the table has, and its entry."""
    names = ((kind, f"{kind.__module__}:{kind.__qualname__}") for kind in type(model).__mro__)
    return next(((kind, table[name]) for kind, name in names if name in table), (None, None))


def compile_entry(model: Any, compile: Compile) -> Any:
    _, compiler = _entry(_COMPILERS, model)
    return compiler(model, compile) if compiler else compile(model)


def as_detector(model: Any) -> Any:
    """Any other model is returned as it is, and so is a user's subclass whose ``forward`` takes something else."""
    kind, adapter = _entry(_DETECTORS, model)
    return adapter(model) if adapter and _first_parameter(type(model)) == _first_parameter(kind) else model


def _first_parameter(kind: type) -> list[str]:
    return list(inspect.signature(getattr(kind, "forward", lambda: None)).parameters)[1:2]
