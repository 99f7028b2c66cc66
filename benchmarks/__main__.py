"""Checks each candidate's result against eager's, times them in turn, and writes tables and JSON."""

import argparse
import contextlib
import importlib.metadata
import json
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torchvision

import inductor_detops

from .cases import CASES, SUITES, samples
from .measuring import Bench
from .reports import Row
from .tables import render
from .ways import WAYS


def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": name[1] if name else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "system": platform.platform(),
        "python": platform.python_version(),
        **{module.__name__: str(module.__version__) for module in (torch, torchvision, inductor_detops)},
        **{name: version for name in ("onnxruntime", "openvino") if (version := _installed_version(name))},
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=["ops", "model"])
    add("--only", default="", metavar="REGEX", help="the cases whose name matches")
    add(
        "--candidates", "--contenders", nargs="+", choices=WAYS, default=list(WAYS), help="default: all that a case has"
    )
    add("--import", nargs="+", default=[], dest="modules", metavar="MODULE", help="modules that register ops")
    add("--turns", type=int, default=5)
    add("--cache", type=Path, help="a folder for the compiler caches; a new one gives cold compile times")
    add("--together", action="store_true", help="compile a model's candidates at once, sharing the cores")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="for one step of a candidate; default: 900")
    add("--json", type=Path, default=Path("out/benchmark.json"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    try:
        cases = [*CASES.values(), *samples(options.modules)]
    except ImportError as error:
        parser.error(f"--import: {error}")
    try:
        named = [case for case in cases if re.search(options.only, case.name)]
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    chosen = [case for suite in options.suite for case in named if case.suite == suite]
    chosen = [case for case in chosen if set(case.candidates) & set(options.candidates)]
    if not chosen:
        parser.error(f"no case of {', '.join(options.suite)} has that name and one of those candidates")

    rows: list[Row] = []
    machine = describe_machine()
    report = {"schema": 1, "machine": machine, "cold": bool(options.cache and not options.cache.exists()), "rows": rows}
    print(", ".join(f"{key} {value}" for key, value in machine.items()), end="\n\n", flush=True)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(Bench(options)) as bench:
        for case in chosen:
            rows.append(bench.measure(case))
            options.json.write_text(json.dumps(report, indent=1))
    print(render(rows))
    return 130 if len(rows) < len(chosen) else 1 if any(row["failures"] for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
