"""Score a detector on COCO annotations: the mAP of eager beside that of the compiled model or of exported files."""

import argparse
import contextlib
import importlib.util
import math
import re
import sys
from pathlib import Path

from ..arguments import MODEL_HELP
from ..console import InputError
from .labels import RULES, Mapping


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{MODEL_HELP}; or an exported file")
    add("--annotations", required=True, type=Path, metavar="FILE", help="in COCO's format")
    add("--images", type=Path, metavar="DIR", help="default: the folder of the annotations")
    add("--weights", type=Path, metavar="FILE", help="a checkpoint; default: the COCO weights, or the callable's own")
    add("--bf16", action="store_true", help="run the compiled model under bf16 autocast")
    add(
        "--exported",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="score this export of the model, in place of the compiled one; may be repeated",
    )
    add(
        "--labels",
        type=_rule,
        default="names",
        metavar="RULE",
        help="how labels give category ids: names, ids, from-0, from-1, or pairs such as 1=3,2=7; default: %(default)s",
    )
    add(
        "--exif", choices=("apply", "ignore"), help="whether objects were drawn on upright pictures or on stored pixels"
    )
    add("--sigmas", type=_sigmas, metavar="S,...", help="the spread of each keypoint, or of all; default: COCO's 17")
    add("--limit", type=_limit, metavar="N", help="only the N pictures with the lowest ids")
    add("--max-drop", type=_drop, metavar="D", help="exit 1 if any mAP is more than D below eager's, such as 0.005")


def main(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("faster_coco_eval") is None:
        raise InputError("detops eval needs faster-coco-eval. Run: pip install 'inductor-detops[eval]'")
    from .evaluating import evaluate
    from .report import report

    with contextlib.redirect_stdout(sys.stderr):  # The model's own printing must not end up among the results.
        outcome = evaluate(arguments)
    return report(outcome, arguments)


def _rule(text: str) -> str | Mapping:
    if text in RULES:
        return text
    pairs = [re.fullmatch(r"\s*(\d+)\s*=\s*(-?\d+)\s*", pair) for pair in text.split(",")]
    mapping = {int(pair[1]): int(pair[2]) for pair in pairs if pair}
    if len(mapping) != len(pairs):
        raise argparse.ArgumentTypeError(f"expected {', '.join(RULES)}, or LABEL=ID once for each label, not {text!r}")
    return mapping


def _sigmas(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        if all(0 < float(part) < math.inf for part in text.split(",")):
            return [float(part) for part in text.split(",")]
    raise argparse.ArgumentTypeError(f"expected positive numbers with commas between them, not {text!r}")


def _limit(text: str) -> int:
    if text.isdecimal() and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")


def _drop(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 to below 1, as mAP runs from 0 to 1, not {text!r}")
