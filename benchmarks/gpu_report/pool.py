"""Prepares jobs side by side, times them in turn while nothing else runs, and stops at a deadline."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from .jobs import FAILED, HUNG, LEFT_OUT, PASSED, Job, Result
from .worker import Worker

_POLL_SECONDS = 0.2
# Of the time limit, this much is kept for each job that waits to be timed, up to a share of it.
_SECONDS_TO_TIME, _MOST_TO_TIME = 3.0, 0.3


@dataclass(frozen=True)
class Limits:
    """``busy`` processes work at a time. Up to ``alive`` exist, since those that wait to be timed need no core."""

    seconds: float
    busy: int
    alive: int
    turns: int = 3
    seconds_a_turn: float = 60


class Pool:
    """``record`` gets each job's result as soon as there is one, and again after each turn of timing."""

    def __init__(self, limits: Limits, log: Path, record: Callable[[Job, Result], None]) -> None:
        self._limits, self._log, self._record = limits, log, record
        self._workers: list[Worker] = []

    def run(self, jobs: Sequence[Job]) -> None:
        self._pending, self._deadline = list(jobs), time.monotonic() + self._limits.seconds
        try:
            while self._pending and time.monotonic() < self._deadline:
                self._prepare()
                self._time()
        finally:
            self._close(*self._workers)
        for job in self._pending:
            self._record(job, {"status": LEFT_OUT, "note": "The stage's time ran out before it."})

    def _busy(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.job]

    def _last_moment_to_prepare(self) -> float:
        held = sum(len(worker.held) for worker in self._workers)
        return self._deadline - min(held * _SECONDS_TO_TIME, _MOST_TO_TIME * self._limits.seconds)

    def _prepare(self) -> None:
        """Until all are prepared, every process holds jobs to be timed, or it is high time to time them."""
        while time.monotonic() < self._last_moment_to_prepare():
            while self._pending and len(self._busy()) < self._limits.busy and (free := self._free(self._pending[0])):
                free.prepare(self._pending.pop(0))
            if not self._busy():
                return
            wait([worker.connection for worker in self._busy()], _POLL_SECONDS)
            for worker in self._busy():
                if worker.has_answer():
                    self._finish(worker, worker.job, worker.receive())
                elif time.monotonic() - worker.since > worker.job.seconds:
                    self._finish(
                        worker, worker.job, {"status": HUNG, "note": f"No answer in {worker.job.seconds:g} s."}
                    )
        for worker in self._busy():
            worker.kill()
        for worker in self._busy():
            self._finish(worker, worker.job, {"status": LEFT_OUT, "note": "The stage's time ran out during it."})

    def _free(self, job: Job) -> Worker | None:
        idle = [worker for worker in self._workers if not worker.job and not worker.is_private]
        if idle and not job.alone:
            return idle[0]
        self._close(*(worker for worker in idle if not worker.held))
        if len(self._workers) >= self._limits.alive:
            return None
        self._workers.append(Worker(self._log))
        return self._workers[-1]

    def _finish(self, worker: Worker, job: Job, result: Result) -> None:
        result["seconds"] = round(time.monotonic() - worker.since, 1)
        self._record(job, result)
        if "turns" in result:
            worker.held.append((job, result))
        elif result["status"] != PASSED or worker.is_private:
            self._retire(worker)

    def _retire(self, worker: Worker) -> None:
        """A fault may have spoiled its GPU context. Its other jobs start again, with what they compiled on disk."""
        self._pending[:0] = [job for job, result in worker.held if not result["turns"]]
        worker.held.clear()
        self._close(worker)

    def _time(self) -> None:
        for _ in range(self._limits.turns):
            for worker in list(self._workers):
                for job, result in list(worker.held):
                    if worker.held and time.monotonic() < self._deadline:
                        self._take_turn(worker, job, result)
        self._retire_all()

    def _take_turn(self, worker: Worker, job: Job, result: Result) -> None:
        worker.measure(job)
        limit = min(self._deadline, worker.since + self._limits.seconds_a_turn)
        while not worker.has_answer() and time.monotonic() < limit:
            worker.connection.poll(_POLL_SECONDS)
        if worker.has_answer():
            answer = worker.receive()
        elif limit == self._deadline:
            return
        else:
            answer = {"status": HUNG, "note": f"No answer in {self._limits.seconds_a_turn:g} s of timing."}
        if "turn" in answer:
            result["turns"].append(answer["turn"])
        self._record(job, result if "turn" in answer else result | answer)
        if answer.get("status") in (FAILED, HUNG):
            worker.held.remove((job, result))
            self._retire(worker)

    def _retire_all(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in list(self._workers):
            self._retire(worker)

    def _close(self, *workers: Worker) -> None:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.close()
            self._workers.remove(worker)
