"""A report as a page."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator

from .goals import goals
from .jobs import LEFT_OUT, PASSED, Result
from .names import A_CALL, CHANNELS_LAST, CLOCKS, EAGER, MANY_BOXES, ON_GPU, STOCK
from .report import Report, is_complete, milliseconds, speed_up

_NONE = "–"
_NOTE_LENGTH = 1200
_REHEARSAL = (
    "**No GPU ran this.** Tiny models and inputs ran on the CPU, with Triton's interpreter. It shows that the stages "
    "work, and says nothing about speed. The host's clock stood in for the GPU's, and waits could not be counted. "
    "Fewer inputs, combinations of model and precision, and values of parameters ran than on a GPU."
)


def _table(header: list[str], lines: Iterable[list[object]]) -> str:
    rows = [header, ["---"] * len(header), *([_NONE if cell is None else cell for cell in line] for line in lines)]
    return "\n".join(f"| {' | '.join(str(cell).replace('|', '/') for cell in row)} |" for row in rows)


def _status(result: Result) -> str:
    return "not timed" if result["status"] == PASSED and not is_complete(result) else result["status"]


class _Page:
    def __init__(self, report: Report) -> None:
        self.report, self.is_rehearsal = report, report.machine["rehearsal"]

    def time(self, value: float | None) -> str | None:
        return value and ("ran" if self.is_rehearsal else f"{value:.3f}")

    def ratio(self, theirs: float | None, ours: float | None) -> str | None:
        figure = speed_up(theirs, ours)
        return f"{figure:.2f}×" if figure and not self.is_rehearsal else None

    def kernels(self, results: dict[str, Result]) -> Iterator[str]:
        lines = ([name, _status(each), each.get("inputs"), each.get("seconds")] for name, each in results.items())
        yield _table(["kernel", "result", "inputs", "seconds"], lines)

    def sanitizer(self, results: dict[str, Result]) -> Iterator[str]:
        lines = ([name, _status(each), each.get("summary") or None] for name, each in results.items())
        yield _table(["tool, file of kernels", "result", "the tool's summary"], lines)

    def models(self, results: dict[str, Result]) -> Iterator[str]:
        everything = {name: each for stage in self.report.stages.values() for name, each in stage.items()}

        def line(name: str, result: Result) -> list[object]:
            own = milliseconds(result, A_CALL)
            rivals = (f"{result.get('model')}, {result.get('precision')}, {way}" for way in (EAGER, STOCK))
            ratios = [self.ratio(milliseconds(everything.get(rival), A_CALL), own) for rival in rivals]
            counts = [result.get("graphs") or None, result.get("waits"), result.get("seconds")]
            return [name, _status(result), self.time(own), *ratios, *counts, result.get("agreement")]

        header = ["work", "result", "ms", "against eager", "against stock", "graphs", "waits", "seconds to prepare"]
        yield _table([*header, "beside eager fp32"], (line(*item) for item in results.items()))
        if watched := {name: each["cuda_graphs"] for name, each in results.items() if "cuda_graphs" in each}:
            lines = (
                [name, seen["recorded"], seen["replayed_in_a_call"], seen["recorded_later"], " ".join(seen["remarks"])]
                for name, seen in watched.items()
            )
            yield _table(["CUDA graphs", "recorded", "replayed in a call", "recorded later", "Inductor says"], lines)

    training = deployment = models

    def speed(self, results: dict[str, Result]) -> Iterator[str]:
        def line(name: str, result: Result) -> list[object]:
            cells: list[object] = [name, _status(result), result.get("rival")]
            for clock in CLOCKS:
                ours, theirs = (milliseconds(result, f"{who}, {clock}") for who in ("ours", "rival"))
                cells += [self.time(ours), self.time(theirs), self.ratio(theirs, ours)]
            return cells

        header = [
            "op",
            "result",
            "rival",
            "elapsed, ms",
            "rival's",
            "speed-up",
            "on the GPU, ms",
            "rival's",
            "speed-up",
        ]
        yield _table(header, (line(*item) for item in results.items()))
        if not self.is_rehearsal and (entry := speed_table_entry(results)):
            yield "Against each op's fallback, for `SPEED_UPS` in `inductor_detops/gpu/speeds.py`:"
            yield f"```python\n{json.dumps({self.report.machine['architecture']: entry}, indent=4)}\n```"

    def tuning(self, results: dict[str, Result]) -> Iterator[str]:
        def lines() -> Iterator[list[object]]:
            for name, result in results.items():
                ours = milliseconds(result, f"ours, {ON_GPU}")
                rival = milliseconds(self.report.stages.get("speed", {}).get(name), f"rival, {ON_GPU}")
                for parameter, (first, *others) in result.get("parameters", {}).items():
                    times = {value: milliseconds(result, f"{parameter}={value}, {ON_GPU}") for value in others}
                    times = {value: time for value, time in {first: ours, **times}.items() if time}
                    best = min(times, key=times.__getitem__) if times and not self.is_rehearsal else None
                    cells = ", ".join(f"{value}: {self.time(time)}" for value, time in times.items())
                    yield [
                        name,
                        parameter,
                        cells or None,
                        best,
                        *(self.ratio(each, times.get(best)) for each in (ours, rival)),
                    ]

        header = ["op", "parameter", "ms on the GPU, the value in use first", "best", "its gain", "against the rival"]
        yield _table(header, lines())
        if fixed := [name for name, each in results.items() if each.get("parameters") == {}]:
            yield f"With no tunable parameter: {'; '.join(fixed)}."


def speed_table_entry(results: dict[str, Result]) -> dict[str, float]:
    """Of two layouts the worse figure, by the GPU's clock."""
    entry: dict[str, float] = {}
    for name, result in results.items():
        theirs = milliseconds(result, f"{'rival' if result.get('fallback_is_rival') else 'fallback'}, {ON_GPU}")
        figure, op = speed_up(theirs, milliseconds(result, f"ours, {ON_GPU}")), name.removesuffix(CHANNELS_LAST)
        if figure and result["status"] == PASSED and op != MANY_BOXES:
            entry[op] = min(round(figure, 2), entry.get(op, float("inf")))
    return entry


def _remarks(results: dict[str, Result]) -> Iterator[str]:
    yield from dict.fromkeys(each["stand_in"] for each in results.values() if "stand_in" in each)
    for name, result in results.items():
        refusals = [f"{value} does not run. {why}" for value, why in result.get("refused", {}).items()]
        note = "" if result["status"] == LEFT_OUT else result["note"][:_NOTE_LENGTH]
        if text := "\n".join(filter(None, [note, result.get("remark"), *refusals])):
            yield f"{name} ({result['status']}):\n\n```text\n{text}\n```"
    if left_out := [name for name, each in results.items() if _status(each) in (LEFT_OUT, "not timed")]:
        yield f"**Left out**, until the stage runs again: {'; '.join(left_out)}."


def tally(results: dict[str, Result]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(map(_status, results.values())).items())


def _parts(report: Report, stages: Iterable[str]) -> Iterator[str]:
    machine, page = report.machine, _Page(report)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    if page.is_rehearsal:
        yield from ("# Rehearsal of the GPU report", _REHEARSAL, f"{versions}.")
    else:
        yield from (f"# {machine['card']} ({machine['architecture']})", f"{versions}. TF32 is off.")
    found = {stage: report.stages.get(stage, {}) for stage in stages}
    lines = ([stage, tally(results) or "not run", report.seconds.get(stage)] for stage, results in found.items())
    yield _table(["stage", "jobs", "seconds of its last run"], lines)
    if older := sum(each["sources"] != report.sources for results in found.values() for each in results.values()):
        yield f"{older} of the results came before the package's sources last changed. `--again` repeats them."
    if reached := list(goals(report)):
        yield from ("## The goals, which are set for an H100", _table(["work", "goal", "figure", "result"], reached))
    for stage, results in found.items():
        if results:
            yield from (f"## {stage}", *getattr(page, stage)(results), *_remarks(results))


def render(report: Report, stages: Iterable[str]) -> str:
    return "\n\n".join(_parts(report, stages)) + "\n"
