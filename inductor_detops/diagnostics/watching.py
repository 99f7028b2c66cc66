"""Compile a function under observation, and watch it run."""

import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from .._compat.diagnostics import OP_CALLS, compile_with_inductor, hide_from_dynamo
from .._compat.pytree import tree_leaves
from .causes import Cause
from .findings import Note, Place
from .graphs import GraphReader, detection_op, geometry_of, precision_note
from .places import own_frame, place_of
from .recording import live_stack

_MOST_RUNS = 9
_ENOUGH_SECONDS = 2.0


@dataclass(frozen=True)
class Graph:
    place: Place
    operations: int
    compile_seconds: float


@dataclass
class Run:
    """One call: when it started and ended, and the number, start and end of each graph that it ran."""

    start: float = 0.0
    end: float = 0.0
    graphs: list[tuple[int, float, float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def gaps(self) -> list[float]:
        """The time before each graph, and after the last."""
        edges = [self.start, *(edge for _, *span in self.graphs for edge in span), self.end]
        return [end - start for start, end in zip(edges[::2], edges[1::2], strict=True)]


class Backend:
    """A Dynamo back end that reads each graph, hands it to Inductor if asked to, and clocks its runs."""

    def __init__(self, *, inductor: bool) -> None:
        self.graphs: list[Graph] = []
        self.sizes: list[Note] = []
        self.low_precision: list[Note] = []
        self.run = Run()
        self.in_graph = False
        self._inductor = inductor

    def __call__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        reader = GraphReader(graph, live_stack())
        self.sizes += reader.sizes()
        self.low_precision += reader.low_precision()
        place = reader.start()
        start = time.perf_counter()
        compiled = compile_with_inductor(graph, inputs) if self._inductor else graph.forward
        self.graphs.append(Graph(place, len(reader.nodes), time.perf_counter() - start))
        number = len(self.graphs)

        def clocked(*args: Any) -> Any:
            start = now()
            self.in_graph = True
            try:
                return compiled(*args)
            finally:
                self.in_graph = False
                self.run.graphs.append((number, start, now()))

        return clocked

    def clock(self, call: Callable[[], Any]) -> Run:
        run = self.run = Run(start=now())
        call()
        run.end = now()
        self.run = Run()
        return run

    def typical(self, call: Callable[[], Any], prepare: Callable[[], None]) -> Run:
        """The median of a few calls: more of short ones, which are noisier."""
        runs: list[Run] = []
        while len(runs) < _MOST_RUNS and sum(run.seconds for run in runs) < _ENOUGH_SECONDS:
            prepare()
            runs.append(self.clock(call))
        median = statistics.median_low(run.seconds for run in runs)
        return next(run for run in runs if run.seconds == median)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Observer:
    """A profile function that sees which detection ops are called, and which break keeps each moment out of a graph.

    Time belongs to the break that split or stopped the innermost such function running. Profiling slows Python down,
    so this gives only each break's share of a gap; the gap's length comes from runs that are not observed.
    """

    def __init__(self, backend: Backend, causes: Sequence[Cause]) -> None:
        self.shares: dict[int, Counter[Cause]] = {}
        self.calls: dict[tuple[str, str, bool], None] = {}
        self.low_precision: list[Note] = []
        self._backend = backend
        # Code objects compare by content, so they are told apart by identity.
        self._owners = {id(event.code): cause for cause in causes for event in cause.events}
        self._running: list[Cause] = []
        self._since = 0.0

    @contextmanager
    def observing(self) -> Iterator[None]:
        hide_from_dynamo(Observer._on_event)
        previous = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # cProfile's profiler, which installs itself
                previous.enable()  # type: ignore[union-attr]

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        if event != "call" and event != "return":
            return
        code: CodeType = frame.f_code
        if event == "call" and code in OP_CALLS:
            self._on_op(frame)
        owner = self._owners.get(id(code))
        if owner is None and code.co_name != "clocked":
            return
        moment = time.perf_counter()
        if self._running and not (owner is None and event == "return"):
            gap = self.shares.setdefault(len(self._backend.run.graphs), Counter())
            gap[self._running[-1]] += moment - self._since  # type: ignore[assignment]
        self._since = moment
        if owner is not None and event == "call":
            self._running.append(owner)
        elif owner is not None and self._running:
            self._running.pop()

    def _on_op(self, frame: FrameType) -> None:
        op = detection_op(frame.f_locals["self"])
        if op is None:
            return
        args, kwargs = frame.f_locals["args"], frame.f_locals["kwargs"]
        device = next((leaf.device.type for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)), "cpu")
        self.calls[op.name, device, self._backend.in_graph] = None
        if not self._backend.in_graph:
            for boxes in geometry_of(op, args, kwargs):
                place = place_of(own_frame(live_stack(frame)))
                if note := precision_note(place, f"{op.name} is given coordinates", boxes.dtype):
                    self.low_precision.append(note)
