"""The GPU report: that it outlives its jobs, keeps to its time, resumes, and claims only what was measured."""

import functools
import json
import logging
import os
import subprocess
import sys
import time
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

from benchmarks.gpu_report import goals, markdown, pool, watching, worker
from benchmarks.gpu_report.jobs import Job
from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.pool import Limits
from benchmarks.gpu_report.report import Report, ReportError
from benchmarks.gpu_report.running import STAGES, Run
from tests.benchmarks import unruly
from tests.compiling import ROOT
from tests.samples.implementations import redefine

pytest.importorskip("triton")
from benchmarks.gpu_report import kernels, sanitizer, speed
from inductor_detops.kernels.triton.host import Tunable
from inductor_detops.ops.definition import DEFINITIONS

CARD = {"rehearsal": False, "card": "G1", "architecture": "sm_1", "versions": {"torch": "2.0"}}
CPU, PASTE = Machine("cpu"), "detops::paste_masks"


def run(folder, *names, busy=2, alive=4, seconds=120, patience=60, alone=False, again=False, sources="a"):
    jobs = [
        Job("kernels", name, functools.partial(unruly.job, name, folder), patience if name == "hangs" else 60, alone)
        for name in names
    ]
    Run(folder, CARD, sources).run(jobs, Limits(seconds, busy, alive, 2, patience), again)
    return json.loads((folder / "report.json").read_text())["stages"]["kernels"]


def statuses(results):
    return [result["status"] for result in results.values()]


def events(folder):
    return (folder / "events").read_text().splitlines()


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def test_a_job_that_raises_crashes_or_hangs_costs_only_itself(tmp_path):
    results = run(tmp_path, "timed", "hangs", "raises", "crashes", "is wrong", "last", busy=1, patience=2)
    assert statuses(results) == ["passed", "hung", "failed", "failed", "wrong", "passed"]
    assert len(results["timed"]["turns"]) == 2
    assert not is_running((tmp_path / "compiler").read_text())
    page = (tmp_path / "report.md").read_text()
    assert page.startswith("# G1 (sm_1)\n\ntorch 2.0.")
    assert all(text in page for text in ("ValueError: no such kernel", "status -11", "No answer in 2 s", "off by one"))
    assert "Segmentation fault" in (tmp_path / "report.log").read_text()


def test_a_failure_in_timing_costs_only_its_own_job(tmp_path):
    results = run(tmp_path, "timed and crashes", "timed and hangs", "timed and raises", "timed", busy=1, patience=2)
    assert statuses(results) == ["failed", "hung", "failed", "passed"] and len(results["timed"]["turns"]) == 2


def test_jobs_are_timed_in_turn_while_nothing_else_runs(tmp_path):
    results = run(tmp_path, "timed", "timed slowly", "timed too", "slowly", alive=2, alone=True)
    assert len({result["inputs"] for result in results.values()}) == 4
    running, timed = set(), []
    for edge, step in (event.split(" ", 1) for event in events(tmp_path)):
        running ^= {step}
        assert len(running) < 2 or not any(each.startswith("time") for each in running)
        timed += [step] * (edge == "end" and step.startswith("time"))
    assert timed == ["time timed", "time timed slowly"] * 2 + ["time timed too"] * 2


def test_a_stage_ends_on_time_with_what_it_has_timed_and_names_the_rest(tmp_path, monkeypatch):
    def now():
        """Two seconds before the end, once one job waits to be timed and the other hangs."""
        return 48 * ((tmp_path / "compiler").exists() and "passed" in (tmp_path / "report.json").read_text())

    for module in (pool, worker):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=now))
    results = run(tmp_path, "timed", "hangs", seconds=50, alone=True)
    assert statuses(results) == ["passed", "left out"] and results["timed"]["turns"]
    assert "**Left out**, until the stage runs again: hangs." in (tmp_path / "report.md").read_text()


def test_results_are_on_disk_when_the_run_is_stopped(tmp_path):
    script = f"""
import functools, pathlib
from benchmarks.gpu_report import jobs, pool, running
from tests.benchmarks import unruly
folder, names = pathlib.Path({str(tmp_path)!r}), ("first", "hangs", "last")
running.set_up_process()
chosen = [jobs.Job("kernels", name, functools.partial(unruly.job, name, folder)) for name in names]
running.Run(folder, {CARD!r}, "a").run(chosen, pool.Limits(60, 1, 1))
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as process:
        compiler = tmp_path / "compiler"
        while process.poll() is None and not (compiler.exists() and compiler.read_text()):
            time.sleep(0.05)
        before = (tmp_path / "report.json").read_text()
        process.terminate()
    assert statuses(json.loads(before)["stages"]["kernels"]) == ["passed", "left out", "left out"]
    assert not is_running(compiler.read_text())


def test_a_second_run_repeats_only_what_has_not_passed(tmp_path):
    def prepared(*names, **options):
        (tmp_path / "events").write_text("")
        run(tmp_path, *names, busy=1, **options)
        return [event.removeprefix("begin prepare ") for event in events(tmp_path) if "begin prepare" in event]

    assert prepared("first", "raises") == ["first", "raises"]
    assert prepared("first", "raises", "last", sources="b") == ["raises", "last"]
    assert "1 of the results came before the package's sources last changed" in (tmp_path / "report.md").read_text()
    assert prepared("first", again=True) == ["first"]
    assert statuses(run(tmp_path, "first", "raises", seconds=0, again=True)) == ["passed", "failed", "passed"]


def test_a_folder_of_another_machine_or_a_damaged_one_is_refused(tmp_path):
    Run(tmp_path, CARD, "a").expect([])
    with pytest.raises(ReportError, match="another card"):
        Run(tmp_path, {**CARD, "card": "G2"}, "a")
    (tmp_path / "report.json").write_text("[")
    with pytest.raises(ReportError, match="not a report"):
        Run(tmp_path, CARD, "a")


def timed(times, status="passed", **facts):
    return {"status": status, "note": "", "sources": "a", "turns": [times], **facts}


def kernel(rival_time, fallback_time=1.0, rival="torchvision", **facts):
    times = {"ours": 1.0, "rival": rival_time, "fallback": fallback_time}
    clocks = ("elapsed", "on the GPU")
    return timed({f"{who}, {clock}": ms for who, ms in times.items() for clock in clocks}, rival=rival, **facts)


@pytest.fixture
def invented(tmp_path):
    report = Report(tmp_path / "report.json", dict(CARD), "a")
    times = {"eager": 31.0, "stock": 19.0, "detops": 10.0}
    fields = {"model": "Mask R-CNN", "precision": "fp16"}
    sweep = {"ours, on the GPU": 1.0, "warps=8, on the GPU": 0.5}
    report.stages = {
        "models": {f"Mask R-CNN, fp16, {way}": timed({"call, elapsed": ms}, **fields) for way, ms in times.items()},
        "training": {"Mask R-CNN's training step, fp16, detops": timed({"call, elapsed": 1.0})},
        "speed": {
            speed.MANY_BOXES: kernel(12.0, status="wrong"),
            "a": kernel(3.0, 0.9),
            "a, channels-last": kernel(2.5, 4.0),
            "b": kernel(1.1, rival="decomposition", fallback_is_rival=True),
        },
        "tuning": {"a": timed(sweep, parameters={"warps": [4, 8, 16]}, refused={"warps=16": "Too many."})},
    }
    return report


def verdicts(report):
    return {(work, goal.split()[-1]): verdict for work, goal, _, verdict in goals.goals(report)}


def test_a_goal_is_met_only_by_a_right_result_that_was_measured(invented):
    found = verdicts(invented)
    assert (found["Mask R-CNN, fp16, detops", "eager"], found["Mask R-CNN, fp16, detops", "stock"]) == ("met", "MISSED")
    assert found["Mask R-CNN's training step, fp16, detops", "eager"] == "not measured"
    assert found[f"{speed.MANY_BOXES}, elapsed", "torchvision"] == "DID NOT PASS"
    assert found["each kernel, elapsed", "torchvision"] == "met"
    invented.stages["speed"]["c"] = {"status": "left out"}
    assert verdicts(invented)["each kernel, elapsed", "torchvision"] == "not measured"
    invented.stages["speed"]["d"] = kernel(1.9)
    assert verdicts(invented)["each kernel, elapsed", "torchvision"] == "MISSED"


def test_the_page_has_ratios_the_best_values_and_the_entry_for_the_table_of_speeds(invented):
    page = markdown.render(invented, STAGES)
    assert "| Mask R-CNN, fp16, detops | passed | 10.000 | 3.10× | 1.90× |" in page
    assert "| a | warps | 4: 1.000, 8: 0.500 | 8 | 2.00× | 6.00× |" in page and "warps=16 does not run" in page
    assert json.loads(page.partition("```python")[2].partition("```")[0]) == {"sm_1": {"a": 0.9, "b": 1.1}}


def test_a_rehearsal_claims_no_speed(invented):
    invented.machine["rehearsal"] = True
    page = markdown.render(invented, STAGES)
    assert "No GPU ran this" in page
    assert not any(claim in page for claim in ("×", "10.000", "0.500", "| met", "MISSED", "SPEED_UPS"))


@pytest.fixture
def as_a_job(monkeypatch):
    monkeypatch.setattr(Machine, "set_up", lambda _: None)


def test_a_wrong_kernel_is_found_by_the_check_and_before_it_is_timed(as_a_job, monkeypatch):
    right, job = DEFINITIONS[PASTE].load("decomposition"), {job.name: job for job in speed.jobs(CPU)}[PASTE]
    redefine(monkeypatch, PASTE, triton=lambda _, *args: right(*args))
    assert not kernels.run_checks(CPU, PASTE, kernels.usual).problem and not job.prepare().problem
    redefine(monkeypatch, PASTE, triton=lambda _, *args: right(*args) * 1.001)
    assert kernels.run_checks(CPU, PASTE, kernels.filling).problem.startswith("a detector's input: ")
    assert "sample 1 in torch.float32: " in kernels.run_checks(CPU, PASTE, kernels.unusual).problem
    assert job.prepare().problem


@pytest.mark.parametrize("second", ["is right", "is wrong", "does not build"])
def test_a_sweep_learns_the_parameters_and_times_only_values_that_are_right(as_a_job, monkeypatch, second):
    def tunable(host, masks, *_):
        if host.tuned(Tunable("block", (1, 2))) == 1 or second == "is right":
            return masks
        return masks + 1 if second == "is wrong" else 1 / 0

    job = {job.name: job for job in speed.tuning_jobs(CPU)}[PASTE]
    redefine(monkeypatch, PASTE, triton=tunable)
    outcome = job.prepare()
    assert outcome.facts["parameters"] == {"block": [1, 2]}
    found = "block=2, on the GPU" in outcome.measure(), bool(outcome.problem), bool(outcome.facts["refused"])
    assert found == (second == "is right", second == "is wrong", second == "does not build")


@pytest.mark.parametrize(
    ("output", "status", "expected"),
    [
        ("Every kernel ran.\n========= ERROR SUMMARY: 0 errors", 0, ""),
        ("========= Invalid __global__ read", 86, "========= Invalid __global__ read"),
        ("========= ERROR SUMMARY: 0 errors", 0, None),
        ("Device not supported", 1, None),
    ],
)
def test_the_sanitizer_passes_only_a_program_that_ran_to_its_end_with_no_error(tmp_path, output, status, expected):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
    tool.chmod(0o755)
    if expected is None:
        with pytest.raises(RuntimeError, match=output):
            sanitizer.sanitize(CPU, str(tool), "memcheck", [PASTE])
    else:
        assert sanitizer.sanitize(CPU, str(tool), "memcheck", [PASTE]).problem == expected


def test_warnings_are_counted_each_time_from_python_and_from_native_code():
    def call():
        for _ in range(2):
            warnings.warn("a wait", stacklevel=1)
        os.write(2, b"[W] a wait\n[W] something else\n")

    assert watching.count_warnings(call, "a wait") == 3


def test_cuda_graphs_are_counted_and_inductors_reason_for_a_skip_is_kept(monkeypatch):
    for method in ("capture_begin", "replay"):
        monkeypatch.setattr(torch.cuda.CUDAGraph, method, lambda *_, **__: None)
    with watching.watching_cuda_graphs() as seen:
        torch.cuda.CUDAGraph.capture_begin(None, pool=1)
        torch.cuda.CUDAGraph.replay(None), torch.cuda.CUDAGraph.replay(None)
        log_cudagraph_skip_and_bump_counter("skipping cudagraphs due to cpu device\nin a file")
        logging.getLogger("torch._inductor").warning("something else")
    assert seen == watching.CudaGraphs(1, 2, ["skipping cudagraphs due to cpu device"])


@pytest.mark.slow
def test_the_command_rehearses_a_job_of_most_stages(tmp_path):
    """``make gpu-report-rehearsal`` runs them all."""
    options = ["--rehearsal", "--out", tmp_path, "--only", "paste_masks|fp16, eager"]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_report", *options], cwd=ROOT, check=True)
    stages = json.loads((tmp_path / "report.json").read_text())["stages"]
    assert [stage for stage in stages if "passed" not in statuses(stages[stage])] == ["deployment"]
