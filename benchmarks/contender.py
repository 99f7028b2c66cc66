"""One way of running the cases, in a process of its own: the package is on or off for a whole process."""

import ctypes
import gc
import io
import multiprocessing
import os
import re
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

import inductor_detops

from .cases import CASES


def _status_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


class _Runner:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        if kind == "detops":
            inductor_detops.enable()

    def prepare(self, name: str) -> tuple[bytes, float, int]:
        """The first result, the seconds that it took and the number of graphs."""
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        self.work = CASES[name].build()
        self.function = self.work.function if self.kind == "eager" else torch.compile(self.work.function)
        start = time.perf_counter()
        result = self.work.call(self.function)
        seconds = time.perf_counter() - start
        saved = io.BytesIO()
        torch.save(result, saved)
        gc.collect()
        return saved.getvalue(), seconds, counters["stats"]["unique_graphs"]

    def time(self, at_least: float) -> float:
        """The mean seconds of as many calls as fill that time."""
        start, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() - start < at_least:
            self.work.call(self.function)
            calls += 1
        return (time.perf_counter() - start) / calls

    def peak_memory(self) -> int | None:
        """How far one call raises the resident set, its result included. Needs Linux and glibc."""
        try:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        except (AttributeError, OSError):
            return None
        before = _status_bytes("VmRSS")
        self.work.call(self.function)
        return max(_status_bytes("VmHWM") - before, 0)


def _serve(kind: str, cache: str | None, connection: Connection) -> None:
    if cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    warnings.filterwarnings("ignore", category=FutureWarning, module="torchvision")
    runner = _Runner(kind)
    connection.send((True, None))
    for method, args in iter(connection.recv, None):
        try:
            connection.send((True, getattr(runner, method)(*args)))
        except Exception:
            connection.send((False, traceback.format_exc()))


class Contender:
    def __init__(self, kind: str, cache: str | None) -> None:
        self.kind = kind
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(kind, cache, theirs))
        self._process.start()
        theirs.close()
        self._connection.recv()

    def ask(self, method: str, *args: Any) -> Any:
        self._connection.send((method, args))
        succeeded, value = self._connection.recv()
        if not succeeded:
            raise RuntimeError(f"{self.kind} failed:\n{value}")
        return value

    def close(self) -> None:
        if self._process.is_alive():
            self._connection.send(None)
        self._process.join()
