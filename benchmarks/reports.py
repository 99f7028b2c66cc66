"""Reading the rows of a run, and the figures that are derived from them."""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def is_timed(row: Row, *kinds: str) -> bool:
    return all(kind in row and row[kind]["seconds"] for kind in kinds)


def ratio(theirs: dict[str, Any], ours: dict[str, Any]) -> float:
    """The median of the turns' ratios."""
    return statistics.median(a / b for a, b in zip(theirs["seconds"], ours["seconds"], strict=False))


def faster_runtime(row: Row) -> str | None:
    """Of ONNX Runtime and OpenVINO in fp32. One with a wrong result counts only if the other's is wrong too."""
    timed = [kind for kind in ("onnxruntime", "openvino") if is_timed(row, kind)]
    right = [kind for kind in timed if row[kind].get("checked", True)]
    return min(right or timed, key=lambda kind: statistics.median(row[kind]["seconds"]), default=None)


def slowdown(layer: dict[str, Any]) -> float:
    """Our time for a convolution over stock's."""
    return ratio(layer["detops"], layer["stock"])


def growth(rows: list[Row]) -> Iterator[tuple[Row, float, Row]]:
    """Each row of a sweep, our time over that for a tenth of the boxes, and the row of that tenth."""
    swept = {(row["series"], row["count"]): row for row in rows if "series" in row and is_timed(row, "detops")}
    for (series, count), row in swept.items():
        if tenth := swept.get((series, count / 10)):
            yield (
                row,
                statistics.median(row["detops"]["seconds"]) / statistics.median(tenth["detops"]["seconds"]),
                tenth,
            )


def _report(path: str) -> list[Row]:
    try:
        report = json.loads(Path(path).read_text())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(report, dict) or report.get("schema") != 1 or "rows" not in report:
        raise argparse.ArgumentTypeError(f"{path} was not written by python -m benchmarks --json")
    return list(report["rows"])


def reports_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{command}", description=description)
    parser.add_argument("reports", nargs="+", type=_report, metavar="FILE", help="the JSON of a run")
    return parser


def rows_of(reports: list[list[Row]]) -> list[Row]:
    """Of a case that was run twice, the later row."""
    return list({row["name"]: row for rows in reports for row in rows}.values())
