"""The process in which trials run.

A kernel that faults spoils the GPU's context for good, and one that hangs takes its process with it. Neither may happen
to the user's.
"""

import contextlib
import queue
import signal
import subprocess
import sys
import threading
from typing import IO

import torch

from .records import TrialResult, parse

READY = "ready"  # In place of a kernel's name: is the device fit for a trial?
_MAIN = "inductor_detops.gpu.trial"
_SECONDS_FOR_ONE = 180
# Any other end, an abort included, can be the system's answer to a lack of memory.
_CRASHES = (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE)


class TrialProcess:
    """Starts when it is first asked, and again behind a kernel that has ended it or spoiled its device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process: subprocess.Popen[str] | None = None
        self._cannot_start: TrialResult | None = None

    def run(self, kernel: str) -> TrialResult:
        if not (self._cannot_start or (self._process and self._ask(READY).accepted)):
            started = self._start()
            if not started.accepted:
                self._cannot_start = TrialResult(False, f"it could not start: {started.reason}", lasting=False)
        return self._cannot_start or self._ask(kernel)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):  # A question that it never read.
                process.stdin.close()  # type: ignore[union-attr]

    def _start(self) -> TrialResult:
        self.close()
        paths, device = list(map(str, sys.path)), str(self._device)
        program = f"import sys; sys.path[:] = {paths!r}; from {_MAIN} import main; main({device!r})"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            return TrialResult(False, str(error), lasting=False)
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(self._process.stdout, self._lines), daemon=True).start()
        return self._ask(READY)

    def _ask(self, kernel: str) -> TrialResult:
        assert self._process
        process, last_words = self._process, ""
        with contextlib.suppress(OSError):  # It has ended, and its output says why.
            print(kernel, file=process.stdin, flush=True)
        try:
            while line := self._lines.get(timeout=_SECONDS_FOR_ONE):
                if result := parse(line).get(kernel):
                    return result
                last_words = line.strip() or last_words
            status = process.wait(_SECONDS_FOR_ONE)
        except (queue.Empty, subprocess.TimeoutExpired):
            self.close()
            return TrialResult(False, f"there was no answer in {_SECONDS_FOR_ONE} s.", lasting=False)
        self.close()
        return TrialResult(False, f"the process ended with status {status}. {last_words}".strip(), -status in _CRASHES)


def _forward(output: IO[str], lines: queue.SimpleQueue[str]) -> None:
    """A pipe cannot be read with a time limit on every system, but a queue can."""
    with output:
        for line in output:
            lines.put(line)
    lines.put("")
