"""One way of running the cases, in a process of its own: the package is on or off for a whole process."""

import contextlib
import gc
import importlib
import io
import multiprocessing
import os
import signal
import time
import traceback
import warnings
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._dynamo.utils import counters

import inductor_detops

from . import layers, memory
from .ways import WAYS, Notes
from .work import Case

_MOST_RETAKES = 3
# A turn's first call wakes threads and faults in memory that lay idle. It counts only if long enough to hide that.
_WARM_UP_SECONDS = 1.0
_EXIT_SECONDS = 20


class CandidateError(RuntimeError):
    """A candidate raised, died or took too long."""


class _Runner:
    def __init__(self, kind: str) -> None:
        self.way = WAYS[kind]
        if self.way.enabled:
            inductor_detops.enable()
        if kind == "stock" or self.way.enabled:
            # enable() imports much of Inductor, so stock's first call should not pay for that either.
            importlib.import_module("torch._inductor.compile_fx")

    def is_ready(self) -> bool:
        return True

    def prepare(self, case: Case, model: Path | None, exports: Path) -> tuple[bytes, Notes]:
        """The first result, and what it took to get it."""
        torch.compiler.reset()
        counters.clear()
        if case.name.startswith("mmdet"):
            inductor_detops.provide_mmcv_ops()
        work = case.work(*([torch.load(model, weights_only=False)] if model else []))
        work = replace(work, exports=exports)
        self.notes: Notes = {}
        threads, start = torch.get_num_threads(), time.perf_counter()
        self.call = self.way.start(work, self.notes)
        result = self.call()
        first = {
            "first_call_seconds": time.perf_counter() - start,
            "threads": threads,
            "graphs": counters["stats"]["unique_graphs"],
            "graphs_from_cache": counters["inductor"]["fxgraph_cache_hit"],
        }
        saved = io.BytesIO()
        torch.save(torch.tensor(result) if isinstance(result, np.ndarray) else result, saved)
        gc.collect()
        return saved.getvalue(), first

    def _mean_seconds(self, at_least: float) -> float:
        calls, start = 0, time.perf_counter()
        while not calls or time.perf_counter() - start < at_least:
            self.call()
            calls += 1
        return (time.perf_counter() - start) / calls

    def time(self, at_least: float) -> float:
        """The mean seconds of as many calls as fill that time."""
        for _ in range(1 + _MOST_RETAKES):
            graphs, seconds = counters["stats"]["unique_graphs"], self._mean_seconds(0)
            if seconds < _WARM_UP_SECONDS:
                seconds = self._mean_seconds(at_least)
            # Stock torch.compile compiles some frames again on its second call. That turn does not count.
            # On MMDetection it also traces on every call, which makes no graph and is part of its time.
            if counters["stats"]["unique_graphs"] == graphs:
                return seconds
        raise RuntimeError("Every call compiles again.")

    def measure_layer(self, layer: layers.Layer, turns: int) -> Notes:
        return layers.measure(layer, turns)

    def finish(self, with_memory: bool) -> Notes:
        """The notes, and how far one call raises the resident set, its result included."""
        peak = memory.with_peak_memory(self.call)[1] if with_memory and memory.can_measure() else None
        return {**self.notes, "peak_bytes": peak}


def _serve(kind: str, cache: str | None, threads: int, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback from every process
    # Importing Ultralytics sets this to 1, for every process that is started later.
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    os.environ.setdefault("YOLO_OFFLINE", "1")  # Loading a model imports Ultralytics, which would look for a network.
    if cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    warnings.filterwarnings("ignore", category=FutureWarning, module="torchvision")
    runner = None
    for method, args in iter(connection.recv, None):
        try:
            runner = runner or _Runner(kind)
            connection.send((True, getattr(runner, method)(*args)))
        except Exception:
            connection.send((False, traceback.format_exc()))


class Candidate:
    """Starts at once. ``send`` does not wait, so that several can start, or compile, side by side."""

    def __init__(self, kind: str, cache: str | None, timeout: float) -> None:
        self._timeout, self._busy = timeout, False
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(kind, cache, torch.get_num_threads(), theirs))
        if cache:
            os.makedirs(cache, exist_ok=True)
        # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
        with mock.patch.dict(os.environ, {"TMPDIR": cache} if cache else {}):
            self._process.start()
        theirs.close()
        self.send("is_ready")

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def send(self, method: str, *args: Any) -> None:
        self._busy = True
        with contextlib.suppress(OSError):  # `receive` says that the process has ended
            self._connection.send((method, args))

    def receive(self) -> Any:
        """Waits for the answer to the last ``send``, if it has not been read yet."""
        if not self._busy:
            return None
        try:
            if not self._connection.poll(self._timeout):
                self.close()
                raise CandidateError(f"It gave no answer in {self._timeout:g} s; --timeout allows more.")
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            raise CandidateError(f"Its process ended with status {self._process.exitcode}.") from None
        self._busy = False
        if not succeeded:
            raise CandidateError(value)
        return value

    def ask(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def close(self) -> None:
        if not self._busy:
            with contextlib.suppress(OSError):
                self._connection.send(None)
            self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join()
