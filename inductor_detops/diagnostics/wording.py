"""The sentences that the text and the HTML forms share."""

from collections import Counter

from .findings import Break, Failure, Findings, OpPath, Place, Recompilation, Rewrite
from .places import short_location

_STAGES = {
    "eager": "The model raises in eager, before any compiling",
    "compile": "The model runs in eager, but fails when compiled",
    "export": "torch.export stops",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.{0 if seconds >= 100 * size else 1}f} {unit}"
    return f"{seconds * 1e6:.0f} us"


def where(place: Place) -> str:
    return f"{short_location(place)} in {place.function}"


def headline(report: Findings) -> str:
    if report.error and report.error.stage == "eager":
        return f"{report.name}: not compiled"
    state = "inductor_detops enabled" if report.enabled else "stock PyTorch"
    breaks = count(len(report.breaks), "break") if report.breaks else "no breaks"
    return f"{report.name}: {count(report.graphs, 'graph')}, {breaks}{' so far' if report.error else ''} ({state})"


def summary(report: Findings) -> list[str]:
    lines = []
    if timing := report.timing:
        in_graphs = sum(graph.seconds for graph in timing.graphs)
        lines.append(
            f"One call takes {duration(timing.compiled_seconds)}: {duration(in_graphs)} in graphs and "
            f"{duration(timing.compiled_seconds - in_graphs)} outside. "
            f"Eager takes {duration(timing.eager_seconds)}. Compiling took {duration(timing.compile_seconds)}."
        )
    if (forecast := report.if_enabled) and forecast.error:
        lines.append(f"With enable() it does not compile: {forecast.error.type}: {forecast.error.message}")
    elif forecast:
        removed = sum(entry.removed_by_enable is True for entry in report.breaks)
        uncovered = f", uncover {count(len(forecast.uncovered), 'other')}," if forecast.uncovered else ""
        lines.append(
            f"enable() would remove {removed} of {count(len(report.breaks), 'break')}{uncovered} "
            f"and give {count(forecast.graphs, 'graph')}."
        )
    return lines


def effects(entry: Break) -> str:
    parts = [] if entry.eager_seconds is None else [f"{duration(entry.eager_seconds)} in eager"]
    if entry.frames_split > 1:
        parts.append(f"splits {entry.frames_split} functions")
    return ", ".join(parts)


def reason(entry: Break) -> str:
    if not entry.left_in_eager:
        return entry.reason
    return f"{entry.reason} Dynamo gives up on {', '.join(entry.left_in_eager)}, which may hide more breaks."


def failure(error: Failure) -> str:
    return _STAGES[error.stage] + (f", at {where(error.place)}" if error.place else "")


def op_path(op: OpPath) -> str:
    path = "torchvision's kernel" if op.path == "torchvision" else op.path
    return f"{path} on {op.device}{'' if op.in_graph else ', outside any graph'}"


def recompilations(report: Findings) -> list[tuple[Recompilation, str]]:
    """The first recompilation of each place for each input, with how many more there were."""
    totals = Counter((entry.input, entry.file, entry.line) for entry in report.recompilations)
    rows = []
    for entry in report.recompilations:
        if total := totals.pop((entry.input, entry.file, entry.line), 0):
            rows.append((entry, entry.reason + (f" (and {total - 1} more)" if total > 1 else "")))
    return sorted(rows, key=lambda row: row[0].input == 1)


def replaced_lines(rewrite: Rewrite) -> str:
    if rewrite.first_line == rewrite.last_line:
        return f"In place of line {rewrite.first_line}:"
    return f"In place of lines {rewrite.first_line} to {rewrite.last_line}:"
