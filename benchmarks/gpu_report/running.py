"""The stages in their order, and one run of some of them into a folder."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .jobs import LEFT_OUT, Job, Result
from .markdown import render, tally
from .pool import Limits, Pool
from .report import Report, replace_file

# The most valuable first, each with the function that lists its jobs for a `Machine`.
STAGES = {
    "kernels": "kernels:jobs",
    "sanitizer": "sanitizer:jobs",
    "models": "models:jobs",
    "training": "models:training_jobs",
    "deployment": "models:deployment_jobs",
    "speed": "speed:jobs",
    "tuning": "speed:tuning_jobs",
}
SECONDS_A_STAGE = 450  # With starting and ending its processes, under eight minutes.


class Run:
    """Adds to what the folder already holds of this machine."""

    def __init__(self, folder: Path, machine: dict[str, Any], sources: str, stages: Sequence[str] = (*STAGES,)) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.report, self._stages = folder, Report(folder / "report.json", machine, sources), stages

    def page(self) -> str:
        return render(self.report, self._stages)

    def _save(self) -> None:
        self.report.save()
        replace_file(self.folder / "report.md", self.page())

    def _record(self, job: Job, result: Result) -> None:
        self.report.add(job, result)
        self._save()
        if not result.get("turns") and result["status"] != LEFT_OUT:
            print(f"{job.stage}: {job.name}: {result['status']}", file=sys.stderr, flush=True)

    def expect(self, jobs: Sequence[Job]) -> None:
        """Lists them as left out, which stands if the run is killed or they are not chosen."""
        for job in jobs:
            self.report.add(job, {"status": LEFT_OUT, "note": "It has not run."})
        self._save()

    def run(self, jobs: Sequence[Job], limits: Limits, again: bool = False) -> None:
        self.expect(jobs)
        start, due = time.monotonic(), [job for job in jobs if again or not self.report.has(job)]
        Pool(limits, self.folder / "report.log", self._record).run(due)
        for stage in dict.fromkeys(job.stage for job in due):
            self.report.seconds[stage] = round(time.monotonic() - start)
            print(f"{stage}: {tally(self.report.stages[stage])}", file=sys.stderr, flush=True)
        self._save()


def set_up_process() -> None:
    """Before any worker starts."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the workers are ended too.
    # Each would otherwise start as many compilers as there are cores.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(4, len(os.sched_getaffinity(0)) // 4 + 1)))
