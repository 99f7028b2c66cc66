"""Report a model's graph breaks, with their causes, costs and fixes."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from .arguments import MODEL_HELP, picture_size
from .console import InputError, as_input_error, check_writable, complain, progress, writing

_STANDARD_OUTPUT = Path("-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--image", type=Path, action="append", default=[], metavar="FILE", help="a picture; repeat for several calls")
    add(
        "--size",
        type=picture_size,
        action="append",
        default=[],
        metavar="HxW",
        help="its size; repeat for several calls",
    )
    add("--weights", type=Path, metavar="FILE", help="a checkpoint, except for a callable; default: seeded weights")
    add("--train", action="store_true", help="explain a training step, with made-up targets")
    add("--export", action="store_true", help="also report what stops torch.export")
    add("--no-measure", action="store_true", help="trace only: much quicker, but no times and no kernel paths")
    state = parser.add_mutually_exclusive_group().add_argument
    state("--stock", action="store_true", help="explain stock PyTorch; default: with inductor_detops enabled")
    state("--compare", action="store_true", help="explain both, side by side")
    add("--json", type=Path, nargs="?", const=_STANDARD_OUTPUT, metavar="FILE", help="write JSON (default: print it)")
    add("--html", type=Path, metavar="FILE", help="write one self-contained page")
    add("--max-breaks", type=_count, metavar="N", help="exit 1 if there are more than N breaks")
    add("--baseline", type=Path, metavar="FILE", help="exit 1 on a break that this earlier --json report lacks")


def main(arguments: argparse.Namespace) -> int:
    from .._core.settings import Settings
    from ..activation.switch import active_settings, disable
    from ..diagnostics.baseline import BaselineError, new_breaks, read_baseline
    from ..diagnostics.text import printable
    from ..diagnostics.wording import count, where
    from .models import load_workload

    with as_input_error(BaselineError):
        baseline = read_baseline(arguments.baseline) if arguments.baseline else None
    _check_outputs(arguments)
    # The model's own printing must not end up inside the report.
    with contextlib.redirect_stdout(sys.stderr):
        workload = load_workload(arguments)
        # The model's own module may have enabled the package, with settings of its own.
        ours = active_settings() or Settings()
        disable()
        states = [None, ours] if arguments.compare else [None if arguments.stock else ours]
        reports = [_explain(workload, arguments, settings) for settings in states]
    _write(reports, arguments)

    report = reports[-1]
    problems = [f"{report.error.type}: {report.error.message}"] if report.error else []
    if arguments.max_breaks is not None and len(report.breaks) > arguments.max_breaks:
        problems.append(f"{count(len(report.breaks), 'break')}, but --max-breaks allows {arguments.max_breaks}")
    if baseline is not None:
        problems += [f"new break at {where(entry)}: {entry.source}" for entry in new_breaks(report.breaks, baseline)]
    for problem in problems:
        complain(printable(problem))
    return 1 if problems else 0


def _explain(workload: Any, arguments: argparse.Namespace, settings: Any) -> Any:
    import torch

    from ..activation.switch import enable
    from ..diagnostics import explain_inputs

    options = {"measure": not arguments.no_measure, "backward": arguments.train, "export": arguments.export}
    with (
        enable(settings) if settings else contextlib.nullcontext(),
        torch.set_grad_enabled(arguments.train),
        progress(f"Compiling {arguments.model} {'with inductor_detops' if settings else 'on stock PyTorch'}"),
    ):
        return explain_inputs(workload.model, workload.inputs, **options)


def _write(reports: list[Any], arguments: argparse.Namespace) -> None:
    from ..diagnostics.page import render_page
    from ..diagnostics.report import as_data
    from ..diagnostics.text import render_comparison

    data = as_data(reports[-1])
    texts = list(map(str, reports))
    if arguments.compare:
        data["stock"] = as_data(reports[0])
        texts.append(render_comparison(*reports))
    outputs = {}
    if arguments.json:
        outputs[arguments.json] = json.dumps(data, indent=2) + "\n"
    if arguments.html:
        outputs[arguments.html] = render_page(reports)
    print(outputs.pop(_STANDARD_OUTPUT, "\n\n\n".join(texts)).rstrip("\n"), flush=True)
    for path, content in outputs.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content, encoding="utf-8")


def _check_outputs(arguments: argparse.Namespace) -> None:
    """No output may replace an input or the other output."""
    inputs = [*arguments.image, arguments.weights, arguments.baseline, arguments.model.rpartition(":")[0]]
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, (arguments.json, arguments.html)):
        if os.path.realpath(path) in taken:
            raise InputError(f"cannot write {path}: the command already reads or writes that file")
        taken.add(os.path.realpath(path))
        if path != _STANDARD_OUTPUT:
            check_writable(path)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, not {text!r}")
    return int(text)
