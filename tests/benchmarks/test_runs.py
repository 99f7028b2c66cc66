"""Whole runs of ``python -m benchmarks``, on cheap cases."""

import json
from functools import partial

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import checks
from benchmarks.cases import CASES, detection
from benchmarks.limits import STAGES
from benchmarks.work import Case
from tests.benchmarks import cheap
from tests.detectors import small_mask_rcnn

pytestmark = pytest.mark.slow


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    def run(cases, *flags):
        monkeypatch.setattr(command, "CASES", {case.name: case for case in cases})
        suites = dict.fromkeys(case.suite for case in cases)
        status = command.main(["--suite", *suites, "--turns", "1", "--json", str(tmp_path / "run.json"), *flags])
        printed = capsys.readouterr().out
        print(printed)
        return status, json.loads((tmp_path / "run.json").read_text())["rows"], printed

    return run


def test_a_failure_loses_no_other_figure(bench):
    behaviours = ("dies", "is wrong", "works", "raises")
    cases = [Case("ops", name, partial(cheap.with_rival, name), ("eager", "fill")) for name in behaviours]
    status, (dies, wrong, works, raises, unbuilt), printed = bench(
        [*cases, Case("zoo", "unbuilt", detection, ("eager",), model=cheap.no_model)]
    )
    assert status == 1
    assert all(row["eager"]["seconds"] for row in (dies, wrong, works, raises))
    assert not works["failures"] and works["fill"]["form"] == "quick"
    assert "fill" not in dies and "FAILED: dies, fill: Its process ended with status 9." in printed
    assert "fill" not in raises and "FAILED: raises, fill: ValueError: no such kernel" in printed
    assert not wrong["fill"]["checked"] and "(WRONG)" in printed
    assert "no photograph" in unbuilt["failures"]["case"]


def test_a_candidate_has_the_runs_threads_whatever_a_library_leaves_in_the_environment(bench, monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1" if threads > 1 else "2")
    _, (row,), _ = bench([Case("ops", "exp", partial(cheap.with_rival, "works"), ("eager",))])
    assert row["eager"]["threads"] == threads


def test_every_way_of_running_a_model(bench, tmp_path):
    kinds = [kind for kind in CASES["maskrcnn_resnet50_fpn"].candidates if kind != "stages"]
    case = Case("model", "one layer", detection, tuple(kinds), checks.same_detections, cheap.OneLayerDetector)
    status, (row,), printed = bench([case], "--cache", str(tmp_path / "cache"))
    assert status == 0 and all(row[kind]["checked"] for kind in kinds)
    assert [(row[kind]["cold"], row[kind]["graphs_from_cache"]) for kind in ("detops", "warm")] == [(1, 0), (0, 1)]
    assert row["package"]["load_seconds"] > 0 and row["stock"]["graphs"] > row["detops"]["graphs"] == 1
    for goal in ("fp32", "bf16 autocast", "package", "cold cache", "warm cache"):
        assert f"| one layer, {goal} | at " in printed


def test_a_layer_that_two_models_share_is_timed_once(bench):
    cases = [Case("layers", name, detection, ("stock", "detops"), model=cheap.OneLayerDetector) for name in "ab"]
    status, (first, second), printed = bench(cases)
    assert status == 0 and first["layers"] == second["layers"]
    assert "| 1×3×480×640 to 5, 96×96, stride 96, padding 0, bias | " in printed and "| all | 1 | " in printed


def test_every_stage_gets_its_time(bench):
    case = Case("model", "small", detection, ("eager", "stages"), checks.same_detections, small_mask_rcnn)
    status, (row,), _ = bench([case])
    assert status == 0 and row["stages"]["graphs"] == 1
    *stages, _ = row["stages"]["stages"]
    assert [stage["name"] for stage in stages] == [stage.name for stage in STAGES]
    assert all(stage["seconds"] > 0 and stage["limit_seconds"] > 0 for stage in stages)
