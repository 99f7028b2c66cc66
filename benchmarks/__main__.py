"""Checks each contender's result against eager's, times them in turn, and writes a table and JSON."""

import argparse
import contextlib
import io
import json
import platform
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torchvision

import inductor_detops
from inductor_detops.zoo.agreement import compare_detections

from .cases import CASES, SUITES, Case
from .contender import Contender

TURN_SECONDS = 0.15
# Long enough for the last contender's OpenMP threads to stop spinning.
PAUSE_SECONDS = 0.03


def check(case: Case, actual: Any, expected: Any) -> None:
    if case.suite in ("model", "zoo"):
        agreement = compare_detections(expected[0], actual[0])
        assert agreement.expected and agreement.agrees, f"{case.name}: {agreement}"
    elif case.suite == "training":
        # The two draw different random samples of anchors and proposals. The tests compare without sampling.
        torch.testing.assert_close(actual, expected, rtol=0.25, atol=0)
    else:
        for found, wanted in zip(*(r if isinstance(r, tuple) else (r,) for r in (actual, expected)), strict=True):
            tolerance = 1e-4 * float(wanted.abs().max()) if wanted.is_floating_point() else 0
            torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance, msg=lambda text: f"{case.name}: {text}")


def measure(case: Case, contenders: dict[str, Contender], turns: int) -> dict[str, Any]:
    figures: dict[str, dict[str, Any]] = {}
    results = {}
    for kind in case.contenders:
        saved, seconds, graphs = contenders[kind].ask("prepare", case.name)
        results[kind] = torch.load(io.BytesIO(saved))
        check(case, results[kind], results["eager"])
        figures[kind] = {"first_call_seconds": seconds, "graphs": graphs, "seconds": []}
    results.clear()
    if "stock" in figures:
        contenders["stock"].ask("time", 0)  # It compiles some frames again on its second call.
    for _ in range(turns):
        for kind, own in figures.items():
            time.sleep(PAUSE_SECONDS)
            own["seconds"].append(contenders[kind].ask("time", TURN_SECONDS))
    for kind, own in figures.items():
        own["peak_bytes"] = contenders[kind].ask("peak_memory") if case.suite == "ops" else None
        ratios = (theirs / ours for theirs, ours in zip(own["seconds"], figures["detops"]["seconds"], strict=True))
        own["ratio_to_detops"] = statistics.median(ratios)
    return {"suite": case.suite, "name": case.name, **figures}


def table_row(row: dict[str, Any]) -> str:
    def each(text: Any, *kinds: str) -> list[str]:
        return [text(row[kind]) if kind in row else "–" for kind in kinds]

    def milliseconds(own: dict[str, Any]) -> str:
        value = 1e3 * statistics.median(own["seconds"])
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    cells = [
        row["name"],
        *each(milliseconds, "eager", "stock", "detops"),
        *each(lambda own: f"{own['ratio_to_detops']:.2f}×", "eager", "stock"),
        " / ".join(
            each(lambda own: "–" if own["peak_bytes"] is None else f"{own['peak_bytes'] / 1e6:.1f}", "eager", "detops")
        ),
        " / ".join(each(lambda own: str(own["graphs"]), "stock", "detops")),
        " / ".join(each(lambda own: f"{own['first_call_seconds']:.0f}", "stock", "detops")),
    ]
    return f"| {' | '.join(cells)} |"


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
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["ops", "model"])
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose name matches")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument(
        "--cache", type=Path, help="a folder for the compiler caches; a new one gives cold compile times"
    )
    parser.add_argument("--json", type=Path, default=Path("out/benchmark.json"))
    options = parser.parse_args()

    report = {
        "schema": 1,
        "machine": describe_machine(),
        "cold": bool(options.cache and not options.cache.exists()),
        "rows": [],
    }
    print(", ".join(f"{key} {value}" for key, value in describe_machine().items()), end="\n\n")
    print(
        "| work | eager, ms | stock, ms | detops, ms | against eager | against stock | peak MB, eager / detops "
        "| graphs, stock / detops | first call, s, stock / detops |\n|---|" + "--:|" * 8
    )
    options.json.parent.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []
    with contextlib.ExitStack() as stack:
        contenders = {}
        for kind in ("eager", "stock", "detops"):
            cache = str(options.cache.absolute() / kind) if options.cache else None
            contenders[kind] = stack.enter_context(contextlib.closing(Contender(kind, cache)))
        chosen = [case for case in CASES.values() if re.search(options.only, case.name)]
        for case in (case for suite in options.suite for case in chosen if case.suite == suite):
            rows.append(measure(case, contenders, options.turns))
            print(table_row(rows[-1]), flush=True)
            options.json.write_text(json.dumps({**report, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
