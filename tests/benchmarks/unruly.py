"""Jobs that misbehave. Each worker imports this module, so it imports no torch."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_report.jobs import Outcome


def misbehave(how: str, folder: Path) -> None:
    if how == "raises":
        raise ValueError("no such kernel")
    if how == "crashes":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGSEGV)
    if how == "hangs":
        compiler = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (folder / "compiler").write_text(str(compiler.pid))
        compiler.wait()


def job(name: str, folder: Path) -> Outcome:
    """Its name says what it does. The file ``events`` gets a line as each of its steps begins and ends."""

    def step(kind: str, how: str) -> dict[str, float]:
        with (folder / "events").open("a", buffering=1) as events:
            events.write(f"begin {kind} {name}\n")
            misbehave(how, folder)
            time.sleep(0.3 if name.endswith("slowly") else 0.01)
            events.write(f"end {kind} {name}\n")
        return {"call, elapsed": 2.0}

    step("prepare", name)
    measure = (lambda: step("time", name.removeprefix("timed and "))) if name.startswith("timed") else None
    return Outcome({"inputs": os.getpid()}, "off by one" * (name == "is wrong"), measure)
