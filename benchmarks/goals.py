"""The project's goals for speed, beside what a run reached."""

from collections.abc import Iterator

from .reports import Row, faster_runtime, growth, is_timed, ratio, slowdown

# Below this, the pages that a call touches are lost in those that the process holds anyway.
_SMALLEST_PEAK = 2**20
MOST_SLOWDOWN = 1.1
_AGAINST_EXTENSIONS = {
    "nms_rotated": {"detectron2": 20, "openvino": 3},
    "roi_align_rotated": {"detectron2": 10},
    "soft_nms": {"mmcv": 3, "openvino": 3},
    "ms_deform_attn": {"grid_sample": 5},
    "ms_deform_attn backward": {"grid_sample": 3},
}


def _line(work: str, goal: str, value: float, right: bool) -> list[str]:
    """``goal`` starts like ``at least 2.7×``, or names a fraction."""
    _, direction, number, *_ = goal.replace("×", "").split()
    above, _, below = number.partition("/")
    bound = float(above) / float(below or 1)
    met = value >= bound if direction == "least" else value <= bound
    return [work, goal, f"{value:.2f}×", "WRONG RESULT" if not right else "met" if met else "short"]


def _is_right(row: Row, *kinds: str) -> bool:
    return all(row[kind].get("checked", True) for kind in kinds)


def _times(row: Row, work: str, goal: str, above: str, below: str) -> Iterator[list[str]]:
    if is_timed(row, above, below):
        yield _line(work, goal, ratio(row[above], row[below]), _is_right(row, above, below))


def _first_calls(row: Row, work: str, goal: str, above: str, below: str) -> Iterator[list[str]]:
    if above in row and row.get(below, {}).get("cold") and row["detops"]["cold"] and not row.get("together"):
        value = row[above]["first_call_seconds"] / row[below]["first_call_seconds"]
        yield _line(work, goal, value, _is_right(row, above, below))


def goals(rows: list[Row]) -> Iterator[list[str]]:
    """Those that these rows bear on: the work, the goal, the figure and a result."""
    for row in rows:
        name = row["name"]
        if row["suite"] == "model":
            yield from _times(row, f"{name}, fp32", "at least 2.7× eager", "eager", "detops")
            yield from _times(row, f"{name}, bf16 autocast", "at least 4.5× eager fp32", "eager", "bf16")
            yield from _times(row, f"{name}, package", "at most 1.05× the time of torch.compile", "package", "detops")
            yield from _times(row, f"{name}, int8", "at least 2× the fp32 package", "package", "int8")
            if "detops" in row:
                yield from _first_calls(row, f"{name}, cold cache", "at most 1× stock's first call", "detops", "stock")
                yield from _first_calls(row, f"{name}, warm cache", "at most 1/3 of the cold time", "warm", "detops")
        if row["suite"] in ("model", "zoo"):
            yield from _times(row, name, "at least 1.3× stock", "stock", "detops")
        if row["suite"] == "runtimes":
            yield from _against_runtimes(row)
        if row.get("layers"):
            worst, goal = max(map(slowdown, row["layers"])), f"at most {MOST_SLOWDOWN}× stock's time"
            yield _line(f"{name}, the worst", goal, worst, not row.get("failures"))
        if row["suite"] == "training":
            yield from _times(row, name, "at least 1.5× eager", "eager", "detops")
        if row["suite"] == "ops":
            if is_timed(row, "onnxruntime", "openvino", "detops"):
                factor = 1 if "in a graph" in name else 2 if name.startswith("nms") else 3
                goal = f"at least {factor}× the best peer"
                yield from _times(row, name, goal, row["best_peer"], "detops")
            yield from _times(row, name, "at most 1.2× the time to write the output", "detops", "fill")
        for kind, factor in _AGAINST_EXTENSIONS.get(name.partition(",")[0], {}).items():
            yield from _times(row, name, f"at least {factor}× {kind}", kind, "detops")
    yield from _growth(rows)


def _against_runtimes(row: Row) -> Iterator[list[str]]:
    name = row["name"]
    if is_timed(row, "onnxruntime", "openvino") and (peer := faster_runtime(row)):
        yield from _times(row, f"{name}, fp32", "at least 1.1× the faster peer", peer, "detops")
    yield from _times(row, f"{name}, bf16", "at least 1× OpenVINO", "openvino_bf16", "bf16")
    if name == "Mask R-CNN":
        yield from _times(row, f"{name}, fp32", "at least 3.3× eager", "eager", "detops")
    share = 0.35 if name == "Mask R-CNN" else 1
    yield from _first_calls(row, f"{name}, cold cache", f"at most {share}× stock's first call", "detops", "stock")


def _growth(rows: list[Row]) -> Iterator[list[str]]:
    for series in dict.fromkeys(row["series"] for row in rows if "series" in row):
        steps = list(growth([row for row in rows if row.get("series") == series]))
        right = all(_is_right(row, "detops") and _is_right(tenth, "detops") for row, _, tenth in steps)
        work = f"nms, ten times the {series} boxes, worst step"
        if steps:
            yield _line(work, "at most 15× the time", max(factor for _, factor, _ in steps), right)
        peaks = [(row["detops"]["peak_bytes"], tenth["detops"]["peak_bytes"]) for row, _, tenth in steps]
        if factors := [large / small for large, small in peaks if small and small >= _SMALLEST_PEAK]:
            yield _line(work, "at most 15× the memory", max(factors), right)
