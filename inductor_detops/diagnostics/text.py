"""The report as plain text. It has no markup, so a line of source is shown as it is."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from . import wording
from .findings import Break, Failure, Findings, Note
from .places import short_location

_WIDTH = 116
_MOST_ROWS = 12
_MOST_GRAPHS = 3
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render_text(report: Findings) -> str:
    at_breaks = {(entry.file, entry.line) for entry in report.breaks}
    sizes = [note for note in report.data_dependent_sizes if (note.file, note.line) not in at_breaks]
    recompilations = [
        f"input {entry.input}, {entry.function} ({short_location(entry)}): {reason}"
        for entry, reason in wording.recompilations(report)
    ]
    uncovered = report.if_enabled.uncovered if report.if_enabled else ()
    sections = [
        [wording.headline(report), *(line for text in wording.summary(report) for line in _wrap(text, ""))],
        _failure(report.error) if report.error else [],
        _breaks("Breaks, costliest first" if report.timing else "Breaks", report.breaks),
        _breaks("Breaks that enable() would uncover", uncovered, report.breaks),
        _section("Graphs, slowest first", _graphs(report), _MOST_GRAPHS),
        # While breaks remain, most recompilations are their doing.
        _section("Recompilations", recompilations, _MOST_GRAPHS if report.breaks else _MOST_ROWS),
        _section("Detection ops", _ops(report), 2 * _MOST_ROWS),
        _section("Data-dependent sizes", _notes(sizes)),
        _section("Geometry in low precision", _notes(report.low_precision)),
    ]
    if report.export:
        sections.append(_failure(report.export.blocker) if report.export.blocker else ["torch.export succeeds."])
    return printable("\n\n".join("\n".join(lines) for lines in sections if lines))


def render_comparison(stock: Findings, ours: Findings) -> str:
    def column(report: Findings) -> list[str]:
        cells = [str(report.graphs), str(len(report.breaks)), str(len(report.recompilations))]
        if timing := report.timing:
            cells += map(wording.duration, (timing.compiled_seconds, timing.eager_seconds, timing.compile_seconds))
        return ["failed"] * 3 if report.error else cells

    labels = ["", "graphs", "breaks", "recompilations", "one call", "one eager call", "compiling"]
    rows = zip(labels, ["stock", *column(stock)], ["enabled", *column(ours)], strict=False)
    return "\n".join(f"{label:<16}{left:>10}{right:>10}" for label, left, right in rows)


def printable(text: str) -> str:
    """``text`` with the characters that would drive a terminal spelled out."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _wrap(text: str, indent: str, label: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent + label,
        subsequent_indent=indent + " " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _section(title: str, rows: Sequence[str], most: int = _MOST_ROWS) -> list[str]:
    more = [f"  and {len(rows) - most} more, in the JSON and HTML forms"] if len(rows) > most else []
    return [title, *(f"  {row}" for row in rows[:most]), *more] if rows else []


def _breaks(title: str, breaks: Sequence[Break], above: Sequence[Break] = ()) -> list[str]:
    lines = [title] if breaks else []
    for number, entry in enumerate(breaks, start=len(above) + 1):
        effects = wording.effects(entry)
        lines.append(f"{number:>3}. {wording.where(entry)}{f'  ({effects})' if effects else ''}")
        lines += [f"     | {entry.source}"] if entry.source else []
        lines += _fix(entry, [*above, *breaks][: number - 1])
    return lines


def _fix(entry: Break, earlier: Sequence[Break]) -> Iterator[str]:
    indent = " " * 5
    if entry.removed_by_enable and not entry.rewrite:
        yield from _wrap(f"{entry.reason} enable() removes it.", indent)
        return
    yield from _wrap(wording.reason(entry), indent)
    for number, other in enumerate(earlier, start=1):
        if entry.rewrite and (other.file, other.rewrite) == (entry.file, entry.rewrite):
            yield f"{indent}Fix: the same as for {number}."
            return
    yield from _wrap(entry.advice, indent, "Fix: ")
    if rewrite := entry.rewrite:
        yield f"{indent}{wording.replaced_lines(rewrite)}"
        yield from (f"{indent}+ {line}".rstrip() for line in textwrap.dedent(rewrite.text).split("\n"))
    elif entry.link and not entry.idiom:
        yield f"{indent}See {entry.link}"


def _failure(error: Failure) -> list[str]:
    lines = [wording.failure(error)]
    if error.place and error.place.source:
        lines.append(f"  | {error.place.source}")
    lines += [f"  {line}" for line in f"{error.type}: {error.message}".split("\n")]
    if error.fix:
        advice, *rewritten = error.fix.split("\n")
        lines += [*_wrap(advice, "  ", "Fix: "), *(f"  + {line}" for line in rewritten)]
    return lines


def _graphs(report: Findings) -> list[str]:
    if report.timing is None or report.graphs < 2:
        return []
    return [
        f"{wording.duration(graph.seconds):>8}  graph {graph.number}, {wording.count(graph.operations, 'op')} from "
        f"{wording.where(graph)}"
        for graph in sorted(report.timing.graphs, key=lambda graph: -graph.seconds)
        if graph.runs
    ]


def _ops(report: Findings) -> list[str]:
    width = max((len(op.op) for op in report.ops), default=0)
    return [f"{op.op:<{width}}  {'; '.join([wording.op_path(op), *op.casts])}" for op in report.ops]


def _notes(notes: Sequence[Note]) -> list[str]:
    return [f"{short_location(note)}: {note.reason}" for note in notes]
