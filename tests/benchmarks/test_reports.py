import argparse
import importlib.util
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.cases import CASES, SUITES
from benchmarks.goals import goals
from benchmarks.measuring import Bench
from benchmarks.plots import draw_sweep
from benchmarks.tables import _LAYOUTS, render
from benchmarks.ways import WAYS


def figures(seconds, first=1.0, **more):
    return {"seconds": [seconds], "first_call_seconds": first, "graphs": 1, "peak_bytes": None, "cold": True, **more}


def swept(count, seconds):
    ours = figures(seconds, peak_bytes=2000 * count)
    return {"suite": "sweep", "name": f"{count} boxes", "series": "scattered", "count": count, "detops": ours}


def test_goals_are_judged_from_the_figures():
    model = {
        "eager": figures(6.0),
        "stock": figures(2.5, first=100),
        "detops": figures(2.0, first=60),
        "warm": {**figures(0, first=21, cold=False), "seconds": []},
        "bf16": figures(1.0, checked=False),
        "package": figures(2.08),
    }
    peers = {"onnxruntime": figures(9), "openvino": figures(2.5), "detops": figures(1), "best_peer": "openvino"}
    rows = [
        {"suite": "model", "name": "m", **model},
        *({"suite": "ops", "name": name, **peers} for name in ("nms", "roi_align")),
        {"suite": "ops", "name": "pasting", "fill": figures(1), "detops": figures(1.1)},
        *(swept(count, seconds) for count, seconds in ((100, 1), (400, 3), (1000, 9), (4000, 48), (10_000, 90))),
    ]
    assert [(work, *reached) for work, _, *reached in goals(rows)] == [
        ("m, fp32", "3.00×", "met"),
        ("m, bf16 autocast", "6.00×", "WRONG RESULT"),
        ("m, package", "1.04×", "met"),
        ("m, cold cache", "0.60×", "met"),
        ("m, warm cache", "0.35×", "short"),
        ("m", "1.25×", "short"),
        ("nms", "2.50×", "met"),
        ("roi_align", "2.50×", "short"),
        ("pasting", "1.10×", "met"),
        ("nms, ten times the scattered boxes, worst step", "16.00×", "short"),
        ("nms, ten times the scattered boxes, worst step", "10.00×", "met"),
    ]
    rows[0]["stock"]["cold"] = False
    assert "cold cache |" not in render(rows)


def test_a_model_is_held_to_the_faster_runtime_that_is_right():
    fp32 = {"stock": figures(3, first=50), "onnxruntime": figures(2.4), "openvino": figures(2.1), "detops": figures(2)}
    row = {"suite": "runtimes", "name": "m", **fp32, "openvino_bf16": figures(1.2), "bf16": figures(1)}
    assert [(work, *reached) for work, _, *reached in goals([row])] == [
        ("m, fp32", "1.05×", "short"),
        ("m, bf16", "1.20×", "met"),
        ("m, cold cache", "0.02×", "met"),
    ]
    row["openvino"].update(checked=False, rejected_forms={"our ONNX export": "is wrong: DIFFERS"})
    printed = render([row])
    assert "| m | 3,000 | 2,400 | 2,100 (WRONG) | 2,000 | 1.50× | 1.20× | 50 | 1 |" in printed
    assert "| m | 1,200 | 1,000 | 1.20× |" in printed and "m: for OpenVINO, our ONNX export is wrong" in printed


def test_the_worst_layers_come_first_and_a_shared_one_counts_once():
    def layer(name, seconds):
        times = {"stock": {"seconds": [1]}, "detops": {"seconds": [seconds]}}
        return {"name": name, "our_kernel": seconds < 1, "stock_is_bound": seconds < 1, **times}

    models = {"a": [layer("shared", 0.5), layer("level", 1.05)], "b": [layer("shared", 0.5), layer("slow", 1.2)]}
    printed = render([{"suite": "layers", "name": name, "layers": layers} for name, layers in models.items()])
    assert "| all | 3 | 1 | 1 | 1.05× | 1.20× |" in printed
    assert printed.index("| slow | no | 1,000 | 1,200 | 1.20× |") < printed.index(
        "| shared | yes | ≥ 1,000 | 500 | ≤ 0.50×"
    )
    assert "| 1.05× | met |" in printed and "| 1.20× | short |" in printed


def test_bf16_and_a_librarys_models_are_left_out_where_they_cannot_run(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": False})
    bench, row = Bench(argparse.Namespace(candidates=["bf16", "detops"])), {"name": "SSDLite", "skipped": {}}
    assert bench._entrants(CASES["SSDLite"], row) == ["eager", "detops"]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert render([{**row, "suite": "runtimes"}, bench.measure(CASES["YOLO11n"])]).splitlines() == [
        "Left out: detops, bf16 autocast, since this CPU has no bf16 instructions.",
        "Left out: YOLO11n, since ultralytics is not installed.",
    ]


def test_a_missing_peer_is_named_and_a_quadratic_one_is_dropped(monkeypatch):
    found = importlib.util.find_spec("torch")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "openvino" else found)
    bench, row = Bench(argparse.Namespace(candidates=list(WAYS))), {**swept(40_000, 1), "skipped": {}}
    for kind, seconds in (("eager", 0.2), ("onnxruntime", 0.1), ("detops", 1.0)):
        bench._last_in_series["scattered", kind] = 10_000, seconds
    assert bench._entrants(CASES["nms sweep, 40,000 scattered"], row) == ["onnxruntime", "detops"]
    assert "Left out: OpenVINO, since openvino is not installed" in render([row])
    assert "Left out: eager, since at the largest sizes a call could take over 3 s" in render([row])


@pytest.mark.parametrize("candidates", [["detops"], ["eager", "detops"]])
def test_eager_never_meets_the_largest_size_untried(candidates):
    bench = Bench(argparse.Namespace(candidates=candidates))
    assert bench._entrants(CASES["nms sweep, 400,000 scattered"], {"skipped": {}}) == ["detops"]


def test_the_plots_are_small_and_name_their_lines(tmp_path):
    pytest.importorskip("matplotlib")
    for path in draw_sweep([swept(10, 1e-4), swept(400_000, 0.1)], tmp_path):
        assert {"inductor_detops", "scattered", "100,000"} <= set(ElementTree.parse(path).getroot().itertext())
        assert path.stat().st_size < 40_000


def test_every_suite_has_a_table():
    assert set(_LAYOUTS) == set(SUITES)
