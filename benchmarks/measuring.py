"""One row of figures: each candidate is prepared and checked, and then all are timed in turn."""

import argparse
import contextlib
import io
import itertools
import re
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .candidate import Candidate, CandidateError
from .layers import Layer, layers_of
from .reports import Row, is_timed, ratio, slowdown
from .ways import IN_BF16, PEERS, WAYS, has_bf16_instructions, missing_modules
from .work import Case

TURN_SECONDS = 0.15
# Long enough for the last candidate's OpenMP threads to stop spinning.
PAUSE_SECONDS = 0.03
# In a sweep, the most that a peer's call may take, and the time after which it takes no more turns.
SWEEP_SECONDS = 3.0
SWEEP_TURN_SECONDS = 0.08
# What is assumed of a peer if --only leaves out the smaller sizes: boxes, and seconds.
_BEFORE_ANY_TIME = 20_000, SWEEP_SECONDS


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Bench:
    """Keeps the candidates' processes from one op to the next. A model gets new ones, and caches of its own."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self._running: dict[str, Candidate] = {}
        self._last_in_series: dict[tuple[str | None, str], tuple[int, float]] = {}
        self._layers: dict[Layer, dict[str, Any]] = {}

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()

    def measure(self, case: Case) -> Row:
        """Whatever goes wrong is under ``failures``, by candidate. The other candidates keep their figures."""
        row: Row = {"suite": case.suite, "name": case.name, "skipped": {}, "failures": {}}
        if case.series:
            row.update(series=case.series, count=case.count)
        _say(case.name)
        try:
            if missing := missing_modules(case.needs):
                row["skipped"]["case"] = f"{missing[0]} is not installed"
            elif case.suite == "layers":
                self._measure_layers(case, row)
            else:
                if case.model:
                    self.close()
                self._prepare(case, row)
                self._time(case, row)
        except Exception:
            self.close()
            row = {key: value for key, value in row.items() if key not in WAYS}
            self._fail(row, "case", traceback.format_exc())
        if case.model and case.suite != "layers":
            self.close()
        _add_ratios(row)
        return row

    def _measure_layers(self, case: Case, row: Row) -> None:
        """All in one process, which is replaced if a layer fails. One that an earlier model had is not timed again."""
        assert case.model
        torch.manual_seed(0)
        model = case.model()
        layers = layers_of(model, partial(case.work(model).call, model))
        cache = self.options.cache and str(self.options.cache.absolute() / "layers")
        for layer in (layer for layer in layers if layer not in self._layers):
            try:
                if "layers" not in self._running:
                    self._running["layers"] = Candidate("stock", cache, self.options.timeout)
                    self._running["layers"].receive()
                figures = self._layers[layer] = self._running["layers"].ask("measure_layer", layer, self.options.turns)
                _say(f"  {layer}: {slowdown(figures):.2f}× stock's time")
            except CandidateError as error:
                self._running.pop("layers").close()
                self._fail(row, str(layer), str(error))
        row["layers"] = [self._layers[layer] for layer in layers if layer in self._layers]

    def _fail(self, row: Row, kind: str, message: str) -> None:
        row["failures"][kind] = message.strip()
        _say(f"  {kind} FAILED: {message.strip()}")

    @contextlib.contextmanager
    def _attempt(self, row: Row, kind: str) -> Iterator[None]:
        try:
            yield
        except CandidateError as error:
            row.pop(kind, None)
            self._running.pop(kind).close()
            self._fail(row, kind, str(error))

    def _entrants(self, case: Case, row: Row) -> list[str]:
        """Eager gives the reference, so it runs once even if it is not chosen. A sweep can do without."""
        wanted = {*self.options.candidates, *([] if case.series else ["eager"])}
        chosen = [kind for kind in case.candidates if kind in wanted]
        for kind in chosen:
            if lacking := WAYS[kind].lacking():
                row["skipped"][kind] = f"{lacking[0]} is not installed" + " (the extra `bench` has it)" * (
                    kind in PEERS
                )
            elif case.suite == "runtimes" and kind in IN_BF16 and not has_bf16_instructions():
                row["skipped"][kind] = "this CPU has no bf16 instructions"
            elif case.suite == "sweep" and kind in PEERS:
                count, seconds = self._last_in_series.get((case.series, kind), _BEFORE_ANY_TIME)
                if seconds * (case.count / count) ** 2 > SWEEP_SECONDS:
                    row["skipped"][kind] = f"at the largest sizes a call could take over {SWEEP_SECONDS:g} s"
        return [kind for kind in chosen if kind not in row["skipped"]]

    def _cache(self, case: Case, name: str) -> Path | None:
        if not self.options.cache:
            return None
        folder = self.options.cache.absolute() / name
        return folder / re.sub(r"\W+", "_", case.name) if case.model else folder

    def _prepare(self, case: Case, row: Row) -> None:
        kinds = self._entrants(case, row)
        caches = {kind: self._cache(case, WAYS[kind].cache_of or kind) for kind in kinds}
        for kind, cache in caches.items():
            if kind not in self._running:
                self._running[kind] = Candidate(kind, cache and str(cache), self.options.timeout)
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model.pt") if case.model else None
            if case.model:
                torch.manual_seed(0)
                torch.save(case.model(), model)
            # Nothing is timed while a process is still importing.
            for kind in kinds:
                with self._attempt(row, kind):
                    self._running[kind].receive()
            kinds = [kind for kind in kinds if kind in self._running]

            def send(kind: str) -> bool:
                cache = caches[kind]
                is_cold = bool(model and cache and not any(cache.glob("fxgraph/*")))
                self._running[kind].send("prepare", case, model, self._cache(case, "exports") or Path(folder))
                return is_cold

            together = row["together"] = bool(self.options.together and case.model)
            early = {kind: send(kind) for kind in kinds if together and not WAYS[kind].cache_of}
            expected = None
            # Those that borrow a cache come last, when it is filled.
            for kind in sorted(kinds, key=lambda kind: bool(WAYS[kind].cache_of)):
                with self._attempt(row, kind):
                    is_cold = early[kind] if kind in early else send(kind)
                    saved, first = self._running[kind].receive()
                    result = torch.load(io.BytesIO(saved))
                    expected = result if kind == "eager" else expected
                    row[kind] = {**first, "cold": is_cold, "seconds": [], "peak_bytes": None}
                    self._check(case, row, kind, result, expected)
        if "eager" not in self.options.candidates:
            row.pop("eager", None)

    def _check(self, case: Case, row: Row, kind: str, result: Any, expected: Any) -> None:
        """A wrong result fails the run. It is timed all the same, and its figures are marked."""
        try:
            if expected is not None:
                seen = (WAYS[kind].check or case.check)(result, expected)
            else:
                verify = None if case.model else case.work().verify
                assert verify, "there is no result of eager's to check it against"
                seen = verify(result)
        except AssertionError as error:
            row[kind]["checked"] = False
            self._fail(row, kind, f"Wrong result: {' '.join(str(error).split())}")
        else:
            row[kind].update(checked=True, check=seen)
            _say(f"  {kind}: first call {row[kind]['first_call_seconds']:.1f} s; {seen}")

    def _time(self, case: Case, row: Row) -> None:
        timed = [kind for kind in case.candidates if kind in row and WAYS[kind].timed]
        turn = SWEEP_TURN_SECONDS if case.series else TURN_SECONDS
        for _, kind in itertools.product(range(self.options.turns), timed):
            if kind not in row or (case.series and kind in PEERS and sum(row[kind]["seconds"]) > SWEEP_SECONDS):
                continue
            time.sleep(PAUSE_SECONDS)
            with self._attempt(row, kind):
                row[kind]["seconds"].append(self._running[kind].ask("time", turn))
        for kind in filter(row.__contains__, timed):
            with self._attempt(row, kind):
                row[kind].update(self._running[kind].ask("finish", not case.model))
                seconds = statistics.median(row[kind]["seconds"])
                _say(f"  {kind}: {1e3 * seconds:,.3f} ms")
                if case.count:
                    self._last_in_series[case.series, kind] = case.count, seconds


def _add_ratios(row: Row) -> None:
    timed = [kind for kind in WAYS if is_timed(row, kind)]
    if "detops" not in timed:
        return
    for kind in timed:
        row[kind]["ratio_to_detops"] = ratio(row[kind], row["detops"])
    if peers := {kind: row[kind]["ratio_to_detops"] for kind in PEERS if kind in timed}:
        row["best_peer"] = min(peers, key=peers.__getitem__)
        row["ratio_of_best_peer"] = peers[row["best_peer"]]
