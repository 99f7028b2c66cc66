"""What a call does besides computing: its waits for the host, and its CUDA graphs."""

import contextlib
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from .machine import Machine

_WAIT = "called a synchronizing CUDA operation"


def count_warnings(call: Callable[[], object], text: str) -> int:
    """Through the file descriptor, since a package's C++ writes its warnings there and not to Python."""
    with tempfile.TemporaryFile("w+", errors="replace") as file, warnings.catch_warnings(record=True) as in_python:
        warnings.simplefilter("always")
        sys.stderr.flush()
        standard_error = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            call()
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        file.seek(0)
        return file.read().count(text) + sum(text in str(warning.message) for warning in in_python)


def count_waits(machine: Machine, call: Callable[[], object]) -> int | None:
    """None where they cannot be seen, which a wait of our own tells."""
    set_mode = getattr(machine.module, "set_sync_debug_mode", lambda _: None)
    one = torch.ones(1, device=machine.device)
    set_mode("warn")
    try:
        own, waits = count_warnings(one.item, _WAIT), count_warnings(call, _WAIT)
    finally:
        set_mode("default")
    return waits if own else None


@dataclass
class CudaGraphs:
    """Inductor can skip a graph without a word, so these count the calls that reach ``torch.cuda.CUDAGraph``."""

    recorded: int = 0
    replayed: int = 0
    remarks: list[str] = field(default_factory=list)


@contextlib.contextmanager
def watching_cuda_graphs() -> Iterator[CudaGraphs]:
    seen, handler, log = CudaGraphs(), logging.Handler(logging.WARNING), logging.getLogger("torch._inductor")

    def counting(method: str, counter: str) -> contextlib.AbstractContextManager[Any]:
        stock = getattr(torch.cuda.CUDAGraph, method)

        def counted(*args: Any, **kwargs: Any) -> Any:
            setattr(seen, counter, getattr(seen, counter) + 1)
            return stock(*args, **kwargs)

        return mock.patch.object(torch.cuda.CUDAGraph, method, counted)

    def note(record: logging.LogRecord) -> None:
        remark = record.getMessage().partition("\n")[0]
        if "cudagraph" in remark.lower() and remark not in seen.remarks:
            seen.remarks.append(remark)

    handler.emit = note  # type: ignore[method-assign]
    log.addHandler(handler)
    try:
        with counting("capture_begin", "recorded"), counting("replay", "replayed"):
            yield seen
    finally:
        log.removeHandler(handler)
