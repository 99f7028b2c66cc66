"""The report as HTML, with no script and nothing to fetch.

The page is built as a tree of elements, never by joining strings, so source text cannot turn into markup.
"""

import itertools
import linecache
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from . import wording
from .findings import Break, Failure, Findings, Note, Place, Timing
from .text import printable

_LINES_AROUND = 3
_THIN = 0.002
_LEGEND = {
    "graph": "in a graph",
    "gap": "in eager, because of a break",
    "mixed": "many short graphs and gaps",
    "overhead": "guards and calls",
}


def render_page(reports: Sequence[Findings]) -> str:
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", wording.headline(reports[-1])),
    )
    return f"<!DOCTYPE html>\n{_serialise(_tag('html', head, _tag('body', _reports(reports)), lang='en'))}\n"


def render_fragment(reports: Sequence[Findings]) -> str:
    return _serialise(_reports(reports))


def _serialise(root: Element) -> str:
    # Character references keep the page right in whatever encoding it is saved.
    return tostring(root, encoding="us-ascii", method="html").decode()


def _tag(tag: str, /, *children: Element | str | None, css: str | None = None, **attributes: str) -> Element:
    element = Element(tag, {**attributes, **({"class": css} if css else {})})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def _reports(reports: Sequence[Findings]) -> Element:
    style = _tag("style", resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    return _tag("div", style, *(_tag("article", *_report(report)) for report in reports), css="detops")


def _report(report: Findings) -> Iterator[Element]:
    yield _tag("h1", wording.headline(report))
    yield from (_tag("p", line) for line in wording.summary(report))
    if report.error:
        yield _failure(report.error)
    if report.timing:
        yield from _timeline(report, report.timing)
    if report.breaks:
        yield _tag("h2", "Breaks, costliest first" if report.timing else "Breaks")
        for number, entry in enumerate(report.breaks, start=1):
            yield _break(number, entry, id=_anchor(report, number))
    if report.if_enabled and report.if_enabled.uncovered:
        yield _tag("h2", "Breaks that enable() would uncover")
        yield from (
            _break(number, entry) for number, entry in enumerate(report.if_enabled.uncovered, len(report.breaks) + 1)
        )
    yield from _table(
        "Graphs, slowest first",
        ("Graph", "Time", "Runs", "Ops", "Inductor took", "Starts at"),
        (
            (g.number, wording.duration(g.seconds), g.runs, g.operations, wording.duration(g.compile_seconds), g)
            for g in sorted(report.timing.graphs if report.timing else (), key=lambda graph: -graph.seconds)
        ),
    )
    recompilations = ((entry.input, entry, entry.reason) for entry in report.recompilations)
    yield from _table("Recompilations", ("Input", "Place", "Why"), recompilations)
    ops = ((op.op, wording.op_path(op), "; ".join(op.casts) or "none") for op in report.ops)
    yield from _table("Detection ops", ("Op", "Path", "Casts"), ops)
    yield from _notes("Data-dependent sizes", report.data_dependent_sizes)
    yield from _notes("Geometry in low precision", report.low_precision)
    if report.export:
        yield _tag("h2", "Export")
        yield _failure(report.export.blocker) if report.export.blocker else _tag("p", "torch.export succeeds.")


def _anchor(report: Findings, number: int) -> str:
    return f"{'enabled' if report.enabled else 'stock'}-break-{number}"


def _timeline(report: Findings, timing: Timing) -> Iterator[Element]:
    numbers = {(entry.file, entry.line): number for number, entry in enumerate(report.breaks, start=1)}
    bar = _tag("div", css="timeline")
    # A loop over detections runs hundreds of graphs that are each far thinner than a pixel.
    for thin, run in itertools.groupby(timing.timeline, lambda span: span.seconds < _THIN * timing.compiled_seconds):
        spans = list(run)
        for part in [spans] if thin else [[span] for span in spans]:
            first, seconds = part[0], sum(span.seconds for span in part)
            number = numbers.get((first.cause.file, first.cause.line)) if first.cause else None
            link: dict[str, str]
            if len(part) > 1:
                css, label, link = "mixed", f"{len(part)} short pieces", {}
            elif first.graph is not None:
                css, label, link = "graph", f"graph {first.graph}", {}
            elif number is not None:
                css, label, link = "gap", f"break {number}", {"href": f"#{_anchor(report, number)}"}
            else:
                css, label, link = "overhead", "guards and calls", {}
            share, title = seconds / timing.compiled_seconds, f"{label}: {wording.duration(seconds)}"
            text = label if share > 0.012 * len(label) else None
            bar.append(_tag("a", text, css=css, title=title, style=f"flex-grow:{1000 * share:.3f}", **link))
    shown = {piece.get("class") for piece in bar}
    yield _tag("h2", f"Time line of one call, {wording.duration(timing.compiled_seconds)}")
    yield bar
    yield _tag("p", *(_tag("span", _tag("i", css=css), _LEGEND[css]) for css in _LEGEND if css in shown), css="legend")


def _break(number: int, entry: Break, **attributes: str) -> Element:
    card = _tag(
        "section",
        _tag("h3", f"{number}. {wording.where(entry)} ", _tag("small", wording.effects(entry))),
        _tag("p", wording.reason(entry)),
        _source(entry),
        _tag("p", _tag("b", "Fix: "), entry.advice),
        **attributes,
    )
    if entry.rewrite:
        card.append(_tag("p", wording.replaced_lines(entry.rewrite)))
        card.append(_tag("pre", textwrap.dedent(entry.rewrite.text), css="rewrite"))
    elif entry.link and not entry.idiom and not entry.removed_by_enable:
        card.append(_tag("p", "See ", _tag("a", entry.link, href=entry.link)))
    if len(entry.stack) > 1:
        stack = "\n".join(f"{wording.where(place)}\n    {place.source}" for place in entry.stack)
        card.append(_tag("details", _tag("summary", "Call stack"), _tag("pre", stack)))
    return card


def _source(place: Place) -> Element | None:
    lines = linecache.getlines(place.file)
    first = max(place.line - _LINES_AROUND, 1)
    around = textwrap.dedent("".join(lines[first - 1 : place.line + _LINES_AROUND])).rstrip().split("\n")
    if linecache.getline(place.file, place.line).strip() != place.source:  # the file has been edited since
        first, around = place.line, [place.source]
    rows = [
        _tag("mark" if number == place.line else "span", _tag("i", str(number)), f"{line}\n")
        for number, line in enumerate(around, start=first)
    ]
    return _tag("pre", *rows, css="source") if place.source else None


def _failure(error: Failure) -> Element:
    advice, _, rewritten = (error.fix or "").partition("\n")
    return _tag(
        "section",
        _tag("h3", wording.failure(error)),
        _source(error.place) if error.place else None,
        _tag("pre", f"{error.type}: {error.message}"),
        _tag("p", _tag("b", "Fix: "), advice) if advice else None,
        _tag("pre", rewritten, css="rewrite") if rewritten else None,
        css="failure",
    )


def _notes(title: str, notes: Sequence[Note]) -> Iterator[Element]:
    rows = ((_tag("div", wording.where(note), _tag("br"), _tag("code", note.source)), note.reason) for note in notes)
    return _table(title, ("Place", "What"), rows)


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[Element]:
    def cell(value: object) -> Element:
        if isinstance(value, Element):
            return _tag("td", value)
        return _tag("td", wording.where(value) if isinstance(value, Place) else str(value))

    if body := [_tag("tr", *map(cell, row)) for row in rows]:
        yield _tag("h2", title)
        yield _tag("table", _tag("tr", *(_tag("th", name) for name in header)), *body)
