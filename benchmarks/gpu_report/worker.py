"""A process that runs jobs, and keeps what they have compiled until it is timed."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .jobs import FAILED, PASSED, WRONG, Job, Result

_NOTE_LENGTH = 4000


def _serve(connection: Connection, log: Path) -> None:
    os.setpgid(0, 0)  # So that its compilers end with it.
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable()
    measures = {}
    while True:
        request = connection.recv()
        try:
            if isinstance(request, Job):
                print(f"[{os.getpid()}] {request.stage}: {request.name}", flush=True)
                outcome = request.prepare()
                measures[request.stage, request.name] = outcome.measure
                answer = {**outcome.facts, "status": WRONG if outcome.problem else PASSED, "note": outcome.problem}
                answer |= {"turns": []} if outcome.measure else {}
            else:
                answer = {"turn": measures[request]()}
        except Exception as error:
            traceback.print_exc()
            note = f"{type(error).__name__}: {error}".strip()[:_NOTE_LENGTH]
            answer = {"status": FAILED, "note": note, "traceback": traceback.format_exc()[-_NOTE_LENGTH:]}
        connection.send(answer)


class Worker:
    """``job`` is the one that it is busy with, and ``held`` has those that wait to be timed, with their results."""

    def __init__(self, log: Path) -> None:
        context = multiprocessing.get_context("spawn")  # A GPU's context does not survive a fork.
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log))
        self._process.start()
        theirs.close()
        self.job: Job | None = None
        self.held: list[tuple[Job, Result]] = []
        self.is_private = False

    def prepare(self, job: Job) -> None:
        self.is_private = job.alone
        self._send(job, job)

    def measure(self, job: Job) -> None:
        self._send(job, (job.stage, job.name))

    def _send(self, job: Job, request: Any) -> None:
        self.job, self.since = job, time.monotonic()
        with contextlib.suppress(OSError):  # `receive` says that the process has ended.
            self.connection.send(request)

    def has_answer(self) -> bool:
        # A process that it started can hold the pipe open after it has ended.
        return self.connection.poll() or not self._process.is_alive()

    def receive(self) -> Result:
        self.job = None
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        self._process.join(5)
        return {"status": FAILED, "note": f"Its process ended with status {self._process.exitcode}."}

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.

    def close(self, seconds: float = 5) -> None:
        """The wait has a limit, since a process can be stuck in the GPU's driver."""
        self.kill()
        self._process.join(seconds)
        self.connection.close()
