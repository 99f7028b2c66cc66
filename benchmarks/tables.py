"""The figures as Markdown tables: ``python -m benchmarks.tables FILE...`` prints those of earlier runs."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .goals import MOST_SLOWDOWN, goals
from .reports import Row, faster_runtime, growth, is_timed, ratio, reports_parser, rows_of, slowdown
from .ways import IN_BF16, WAYS

Figures = dict[str, Any]
_NONE = "–"
_SHORT_TITLES = {"stock": "stock", "fill": "output alone", "openvino_bf16": "OpenVINO", "bf16": "detops"}
_WORST_LAYERS = 10


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    """Without the columns that have no figure."""
    body = list(lines)
    used = [i for i in range(len(header)) if i == 0 or any(line[i].strip(f"{_NONE} /") for line in body)]
    rule = ["---", *["--:"] * len(header)]
    return "\n".join(f"| {' | '.join(line[i] for i in used)} |" for line in (header, rule, *body))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def _milliseconds(own: Figures) -> str:
    mark = "" if own.get("checked", True) else " (WRONG)"
    return _number(1e3 * statistics.median(own["seconds"])) + mark if own["seconds"] else _NONE


def _megabytes(own: Figures) -> str:
    return _NONE if own["peak_bytes"] is None else f"{own['peak_bytes'] / 1e6:.1f}"


def _first_call(own: Figures) -> str:
    return f"{own['first_call_seconds']:.0f}"


def _graphs(own: Figures) -> str:
    return str(own["graphs"] or _NONE)


def _cell(row: Row, text: Callable[[Figures], str], *kinds: str) -> str:
    absent = dict.fromkeys(row.get("failures", ()), "FAILED")
    return " / ".join(text(row[kind]) if kind in row else absent.get(kind, _NONE) for kind in kinds)


def _against(row: Row, theirs: str, ours: str = "detops") -> str:
    return f"{ratio(row[theirs], row[ours]):.2f}×" if is_timed(row, theirs, ours) else _NONE


def _best_peer(row: Row) -> str:
    return _against(row, row["best_peer"]) if {"onnxruntime", "openvino"} & set(row) and "best_peer" in row else _NONE


def _titles(kinds: Iterable[str]) -> list[str]:
    return [f"{_SHORT_TITLES.get(kind, WAYS[kind].title)}, ms" for kind in kinds]


def _ops(rows: list[Row]) -> Iterator[str]:
    kinds = ("eager", "stock", "onnxruntime", "openvino", "fill", "detops")
    yield _table(
        ["work", *_titles(kinds), "against eager", "against the best peer", "peak MB, eager / detops"],
        (
            [
                row["name"],
                *(_cell(row, _milliseconds, kind) for kind in kinds),
                _against(row, "eager"),
                _best_peer(row),
                _cell(row, _megabytes, "eager", "detops"),
            ]
            for row in rows
        ),
    )


def _sweep(rows: list[Row]) -> Iterator[str]:
    kinds = ("eager", "onnxruntime", "openvino", "detops")
    times = {row["name"]: f"{factor:.1f}×" for row, factor, _ in growth(rows)}
    yield _table(
        ["work", *_titles(kinds), "against the best peer", "against a tenth of the boxes", "peak MB, detops"],
        (
            [
                row["name"],
                *(_cell(row, _milliseconds, kind) for kind in kinds),
                _best_peer(row),
                times.get(row["name"], _NONE),
                _cell(row, _megabytes, "detops"),
            ]
            for row in rows
        ),
    )


def _extensions(rows: list[Row]) -> Iterator[str]:
    times = {row["name"]: f"{factor:.1f}×" for row, factor, _ in growth(rows)}

    def rivals(row: Row) -> str:
        present = [kind for kind in WAYS if kind not in ("eager", "detops") and is_timed(row, kind)]
        return "; ".join(f"{WAYS[kind].title} {_milliseconds(row[kind])} ({_against(row, kind)})" for kind in present)

    yield _table(
        ["work", "ours in eager, ms", "compiled, ms", "others, ms (against compiled)", "against a tenth of the boxes"],
        (
            [
                row["name"],
                *(_cell(row, _milliseconds, kind) for kind in ("eager", "detops")),
                rivals(row) or _NONE,
                times.get(row["name"], _NONE),
            ]
            for row in rows
        ),
    )


def _portable(rows: list[Row]) -> Iterator[str]:
    kinds = ("eager", "portable")
    yield _table(
        ["work", *_titles(kinds), "peak MB, eager / portable"],
        (
            [row["name"], *(_cell(row, _milliseconds, kind) for kind in kinds), _cell(row, _megabytes, *kinds)]
            for row in rows
        ),
    )


def _zoo(rows: list[Row]) -> Iterator[str]:
    kinds = ("eager", "stock", "detops")
    manner = " side by side" if any(row.get("together") for row in rows) else ""
    compiling = ["graphs, stock / detops", f"first call{manner}, s, stock / detops"]
    yield _table(
        ["work", *_titles(kinds), "against eager", "against stock", *compiling],
        (
            [
                row["name"],
                *(_cell(row, _milliseconds, kind) for kind in kinds),
                *(_against(row, kind) for kind in kinds[:2]),
                _cell(row, _graphs, *kinds[1:]),
                _cell(row, _first_call, *kinds[1:]),
            ]
            for row in rows
        ),
    )


def _runtimes(rows: list[Row]) -> Iterator[str]:
    def first_call(row: Row, kind: str) -> str:
        state = "side by side" if row.get("together") else "" if row.get(kind, {}).get("cold") else "cache not new"
        return _cell(row, lambda own: _first_call(own) + f" ({state})" * bool(state), kind)

    def having(*kinds: str) -> list[Row]:
        return [row for row in rows if {*row, *row.get("failures", ())} & {*kinds}]

    kinds = ("eager", "stock", "onnxruntime", "openvino", "detops")
    against = ["against eager", "against stock", "against the faster peer"]
    if chosen := having(*kinds):
        yield _table(
            ["fp32", *_titles(kinds), *against, "first call, s, stock", "first call, s, detops"],
            (
                [
                    row["name"],
                    *(_cell(row, _milliseconds, kind) for kind in kinds),
                    *(_against(row, kind) for kind in ("eager", "stock", faster_runtime(row) or "openvino")),
                    *(first_call(row, kind) for kind in ("stock", "detops")),
                ]
                for row in chosen
            ),
        )
    if chosen := having(*IN_BF16):
        yield _table(
            ["bf16", *_titles(IN_BF16), "against OpenVINO"],
            (
                [row["name"], *(_cell(row, _milliseconds, kind) for kind in IN_BF16), _against(row, *IN_BF16)]
                for row in chosen
            ),
        )


def _layers(rows: list[Row]) -> Iterator[str]:
    def summary(name: str, layers: list[Figures]) -> list[str]:
        ratios = [slowdown(layer) for layer in layers]
        counts = len(layers), sum(layer["our_kernel"] for layer in layers), sum(r > MOST_SLOWDOWN for r in ratios)
        return [name, *map(str, counts), f"{statistics.median(ratios):.2f}×", f"{max(ratios):.2f}×"]

    models = {row["name"]: row["layers"] for row in rows if row.get("layers")}
    distinct = list({layer["name"]: layer for layers in models.values() for layer in layers}.values())
    if not distinct:
        return
    slower = f"over {MOST_SLOWDOWN - 1:.0%} slower"
    yield _table(
        ["work", "distinct layers", "on our kernel", slower, "our time over stock's, median", "worst"],
        (summary(*each) for each in [*models.items(), *[("all", distinct)] * (len(models) > 1)]),
    )
    distinct.sort(key=slowdown, reverse=True)
    yield _table(
        ["layer", "our kernel", "stock, ms", "detops, ms", "our time over stock's"],
        (
            [
                layer["name"],
                "yes" if layer["our_kernel"] else "no",
                "≥ " * layer["stock_is_bound"] + _milliseconds(layer["stock"]),
                _milliseconds(layer["detops"]),
                "≤ " * layer["stock_is_bound"] + f"{slowdown(layer):.2f}×",
            ]
            for place, layer in enumerate(distinct)
            if place < _WORST_LAYERS or slowdown(layer) > MOST_SLOWDOWN
        ),
    )


def _model(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        yield _table(
            [row["name"], "ms", "against eager fp32", "against stock", "graphs", "first call, s", "load, s"],
            (
                [
                    way.title,
                    _cell(row, _milliseconds, kind),
                    *(_against(row, theirs, kind) for theirs in ("eager", "stock")),
                    _cell(row, _graphs, kind),
                    _NONE if row.get("together") or kind in ("eager", "stages") else _cell(row, _first_call, kind),
                    _cell(row, lambda own: _number(own["load_seconds"]) if "load_seconds" in own else _NONE, kind),
                ]
                for kind, way in WAYS.items()
                if kind in row or kind in row.get("failures", ())
            ),
        )
        if "stages" in row:
            yield from _stages(row["stages"])


def _stages(own: Figures) -> Iterator[str]:
    fields = ("seconds", "flops", "bytes", "limit_seconds")
    total = {"name": "all", **{field: sum(stage[field] for stage in own["stages"]) for field in fields}}
    yield _table(
        ["stage", "ms", "share", "GFLOP", "MB", "limit, ms"],
        (
            [
                stage["name"],
                _number(1e3 * stage["seconds"]),
                f"{stage['seconds'] / total['seconds']:.1%}",
                _number(stage["flops"] / 1e9) if stage["flops"] else _NONE,
                _number(stage["bytes"] / 1e6) if stage["bytes"] else _NONE,
                _number(1e3 * stage["limit_seconds"]) if stage["limit_seconds"] else _NONE,
            ]
            for stage in (*own["stages"], total)
        ),
    )
    flops, traffic = own["flops_per_second"] / 1e9, own["bytes_per_second"] / 1e9
    yield f"Limits are at {flops:.0f} GFLOP/s and {traffic:.1f} GB/s, both measured in this run."


def _remarks(rows: list[Row]) -> Iterator[str]:
    skipped = [
        (WAYS[kind].title if kind in WAYS else row["name"], why)
        for row in rows
        for kind, why in row.get("skipped", {}).items()
    ]
    for title, why in dict.fromkeys(skipped):
        yield f"Left out: {title}, since {why}."
    for row in rows:
        for kind, way in WAYS.items():
            if row.get(kind, {}).get("other_forms"):
                yield f"{row['name']}: the fastest form for {way.title} was {row[kind]['form']}."
            for form, why in row.get(kind, {}).get("rejected_forms", {}).items():
                yield f"{row['name']}: for {way.title}, {form} {why}"
        for kind, message in row.get("failures", {}).items():
            yield f"FAILED: {row['name']}, {kind}: {_cause(message)}"


def _cause(message: str) -> str:
    """Of a traceback, the line that names the last exception."""
    last = message.rpartition("Traceback (most recent call last):\n")[2]
    return next((line for line in last.splitlines() if line[:1].strip()), message)


_LAYOUTS = {
    "ops": _ops,
    "samples": _ops,
    "extensions": _extensions,
    "sweep": _sweep,
    "portable": _portable,
    "model": _model,
    "zoo": _zoo,
    "libraries": _zoo,
    "training": _zoo,
    "runtimes": _runtimes,
    "layers": _layers,
}


def render(rows: list[Row]) -> str:
    parts = []
    for suite in dict.fromkeys(row["suite"] for row in rows):
        parts += _LAYOUTS[suite]([row for row in rows if row["suite"] == suite])
    if reached := list(goals(rows)):
        parts.append(_table(["work", "goal", "reached", "result"], reached))
    return "\n\n".join(filter(None, [*parts, "\n".join(_remarks(rows))]))


if __name__ == "__main__":
    print(render(rows_of(reports_parser("tables", __doc__).parse_args().reports)))
