"""Draws the growth of NMS from the JSON of ``--suite sweep``, as ``nms-time.svg`` and ``nms-memory.svg``."""

import importlib.util
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .reports import Row, is_timed, reports_parser, rows_of

_LINES = {
    "eager": ("torchvision", "#777777", "o"),
    "onnxruntime": ("ONNX Runtime", "#0072b2", "s"),
    "openvino": ("OpenVINO", "#009e73", "^"),
    "detops": ("inductor_detops", "#d55e00", "D"),
}
# Text stays text, and nothing in the file differs between two drawings of the same figures.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "detops", "font.size": 9, "font.family": "sans-serif"}


def _draw(rows: list[Row], label: str, value: Callable[[dict[str, Any]], float | None], path: Path) -> None:
    from matplotlib import figure, rc_context, ticker

    series = list(dict.fromkeys(row["series"] for row in rows))
    with rc_context(_STYLE):
        sheet = figure.Figure((3.8 * len(series), 3.1), layout="constrained")
        panels = sheet.subplots(1, len(series), sharey=True, squeeze=False)[0]
        for name, panel in zip(series, panels, strict=True):
            for kind, (title, colour, marker) in _LINES.items():
                own = [row for row in rows if row["series"] == name and is_timed(row, kind)]
                if points := sorted((row["count"], y) for row in own if (y := value(row[kind]))):
                    panel.plot(*zip(*points, strict=True), label=title, color=colour, marker=marker, markersize=3)
            panel.set(xscale="log", yscale="log", xlabel="boxes", title=name)
            for axis in (panel.xaxis, panel.yaxis):
                axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
            panel.minorticks_off()
            panel.grid(color="#dddddd", linewidth=0.5)
        panels[0].set_ylabel(label)
        panels[0].legend(frameon=False)
        sheet.savefig(path, metadata={"Date": None, "Creator": None})


def draw_sweep(rows: list[Row], folder: Path) -> list[Path]:
    time, memory = folder / "nms-time.svg", folder / "nms-memory.svg"
    _draw(rows, "ms", lambda own: 1e3 * statistics.median(own["seconds"]), time)
    _draw(rows, "peak memory, MB", lambda own: own["peak_bytes"] and own["peak_bytes"] / 1e6, memory)
    return [time, memory]


def main() -> None:
    parser = reports_parser("plots", __doc__)
    parser.add_argument("--out", type=Path, default=Path("docs"), metavar="DIR", help="default: %(default)s")
    options = parser.parse_args()
    rows = [row for row in rows_of(options.reports) if "series" in row]
    if not rows:
        parser.error("there is no sweep to draw; run python -m benchmarks --suite sweep")
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("matplotlib is not installed: pip install '.[bench]'")
    options.out.mkdir(parents=True, exist_ok=True)
    print(*draw_sweep(rows, options.out), sep="\n")


if __name__ == "__main__":
    main()
