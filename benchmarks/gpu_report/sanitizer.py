"""The stage ``sanitizer``: the kernels under ``compute-sanitizer``. As a program, this is what the tool runs."""

import functools
import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

from inductor_detops.gpu.results import kernel_names

from . import calls, kernels
from .jobs import Job, Outcome
from .machine import Machine

_SECONDS = 240
_FOUND_ERRORS = 86
_OUTPUT_LENGTH = 3000
_DONE = "Every kernel ran."
# Each tool's options, and the inputs that it watches. The padding exposes an access that would land in a neighbour,
# and libraries probe the driver with calls that may fail.
_TOOLS = {
    "memcheck": (["--padding", "1024", "--report-api-errors", "no"], (kernels.filling, kernels.unusual)),
    "racecheck": ([], (kernels.unusual,)),
}


def find_tool() -> str | None:
    folders = [*os.get_exec_path(), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def _command(program: str, tool: str) -> list[str]:
    options = ["--launch-timeout", "0", "--show-backtrace", "device", "--print-limit", "5", *_TOOLS[tool][0]]
    return [program, "--tool", tool, "--kernel-name", "kns=detops_", "--error-exitcode", str(_FOUND_ERRORS), *options]


def sanitize(machine: Machine, program: str | None, tool: str, names: list[str]) -> Outcome:
    done = subprocess.run(
        [*(_command(program, tool) if program else ()), sys.executable, "-m", __name__, machine.kind, tool, *names],
        # In the caching allocator's large blocks, a stray address is a valid one.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    print(done.stdout, flush=True)
    findings = "\n".join(line for line in done.stdout.splitlines() if line.startswith("====="))[:_OUTPUT_LENGTH]
    if done.returncode == _FOUND_ERRORS:
        return Outcome({"kernels": names}, findings)
    if done.returncode or _DONE not in done.stdout:
        raise RuntimeError(f"It ended with status {done.returncode}.\n{done.stdout[-_OUTPUT_LENGTH:]}")
    stand_in = {} if program else {"stand_in": "The interpreter's checks of addresses and races stood in for the tool."}
    return Outcome({"kernels": names, "summary": findings.rpartition("\n")[2].strip("= "), **stand_in})


def jobs(machine: Machine) -> Iterator[Job]:
    """One for each file of kernels, since a process is slow to start under the tool."""
    program = None if machine.is_rehearsal else find_tool()
    if not machine.is_rehearsal and (not program or machine.describe()["versions"]["CUDA"] is None):
        print("sanitizer: skipped, since it needs an NVIDIA GPU and compute-sanitizer on the PATH.")
        return
    files: dict[str, list[str]] = {}
    for name in kernel_names():
        files.setdefault(calls.definition_of(name).triton, []).append(name)
    for tool, (file, names) in itertools.product(["memcheck"] if machine.is_rehearsal else _TOOLS, files.items()):
        prepare = functools.partial(sanitize, machine, program, tool, names)
        yield Job("sanitizer", f"{tool}, {file}", prepare, machine.patience(_SECONDS))


def main(kind: str, tool: str, *names: str) -> None:
    for name, checks in itertools.product(names, _TOOLS[tool][1]):
        print(name, flush=True)
        if problem := kernels.run_checks(Machine(kind), name, checks).problem:
            sys.exit(f"{name}: {problem}")
    print(_DONE)


if __name__ == "__main__":
    main(*sys.argv[1:])
