"""Describe an exception, and try ``torch.export`` to find the one that stops it."""

import contextlib
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .causes import fix_text
from .findings import Export, Failure
from .idioms import recognise
from .places import place_of, raised_at
from .recording import quietly


def describe_failure(stage: str, error: BaseException) -> Failure:
    frame = raised_at(error)
    message, fix = str(error).strip(), None
    if stage != "eager":
        # The compiler's messages go on for pages about its own logging.
        message = re.split(r"\n\s*(?:\n|Hint:)", message)[0]
        if frame is not None and re.search(r"data.dependent|unbacked|numpy", str(error), re.IGNORECASE):
            fix = recognise(frame, "Data-dependent branching", "TensorVariable")
    place = place_of(frame) if frame else None
    return Failure(stage, type(error).__name__, message, place, fix_text(fix) if fix else None)


class _AsModule(nn.Module):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


def try_export(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Export:
    try:
        # On a data-dependent error, export prints the whole graph so far.
        with quietly(), contextlib.redirect_stderr(io.StringIO()):
            module = fn if isinstance(fn, nn.Module) else _AsModule(fn)
            torch.export.export(module, tuple(args), dict(kwargs), strict=getattr(fn, "needs_strict_export", False))
    except Exception as error:
        return Export(describe_failure("export", error))
    return Export(None)
