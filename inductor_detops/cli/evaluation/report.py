"""The table of ``detops eval``, and the checks on its figures."""

import argparse
import os
from collections.abc import Iterator

from ...diagnostics.wording import count, duration
from ..console import complain
from . import labels
from .evaluating import Outcome

_TITLES = {"boxes": "box", "masks": "mask", "keypoints": "keypoint"}
# Another reading of the labels that scores this many times as much, and this much more, shows that ours is wrong.
_FAR_BETTER = 1.5, 0.01


def report(outcome: Outcome, arguments: argparse.Namespace) -> int:
    annotations, mapping = outcome.annotations, outcome.mapping
    folder = os.path.commonpath([os.path.abspath(path.parent) for path in outcome.paths])
    print(outcome.candidates[0].detector.title)
    print(f"  pictures {len(outcome.paths):,} in {folder}, with {count(len(annotations.objects), 'object')}")
    print(f"  labels   {labels.summary(mapping, annotations)}")
    for note in _notes(outcome):
        print(f"  note     {note}")
    print()
    rows = list(_rows(outcome))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), flush=True)
    failures = list(_failures(outcome, arguments.max_drop))
    for failure in failures:
        complain(failure)
    return 1 if failures else 0


def _notes(outcome: Outcome) -> Iterator[str]:
    yield from outcome.notes
    if lacking := labels.unreached(outcome.mapping, outcome.annotations):
        yield f"no label stands for {lacking}, whose objects count as missed"
    found = outcome.candidates[0].found
    if dropped := sum(each["label"] not in outcome.mapping for each in found):
        yield f"{dropped:,} of {count(len(found), 'detection')} are left out, as their labels stand for no category"
    for each in outcome.candidates:
        if each.not_finite:
            yield f"{each.name} gave {count(each.not_finite, 'detection')} with a NaN or an infinity, left out here"


def _rows(outcome: Outcome) -> Iterator[list[str]]:
    reference, expected = outcome.candidates[0], outcome.precisions[0]
    yield ["", "box AP50", *(f"{_TITLES[kind]} mAP" for kind in expected), "a picture", "first call"]
    for candidate, found in zip(outcome.candidates, outcome.precisions, strict=True):
        compared = candidate is not reference
        means = [
            f"{found[kind].mean:.4f}" + f" ({found[kind].mean - first.mean:+.4f})" * compared if kind in found else "-"
            for kind, first in expected.items()
        ]
        speed = f" ({reference.seconds / candidate.seconds:.2f}x)" * compared
        times = duration(candidate.seconds / len(outcome.paths)) + speed, duration(candidate.start)
        yield [candidate.name, f"{found['boxes'].at_half:.4f}", *means, *times]


def _failures(outcome: Outcome, max_drop: float | None) -> Iterator[str]:
    name, expected = outcome.candidates[0].name, outcome.precisions[0]
    ours, (factor, margin) = expected["boxes"].mean, _FAR_BETTER
    best, rule = max(((mean, rule) for rule, mean in outcome.by_rule.items()), default=(0.0, ""))
    if best > factor * ours + margin:
        yield f"the labels seem misread: {name} has a box mAP of {best:.4f} with --labels {rule} ({labels.RULES[rule]})"
    elif not ours:
        yield f"{name} finds none of the objects, so these figures compare nothing; check the weights and the labels"
    for candidate, found in zip(outcome.candidates, outcome.precisions, strict=True) if max_drop is not None else ():
        for kind, first in expected.items():
            if kind not in found:
                yield f"{candidate.name} has no {kind} to compare"
            elif (drop := first.mean - found[kind].mean) > (max_drop or 0):
                yield f"{candidate.name} loses {drop:.4g} of {_TITLES[kind]} mAP, but --max-drop is {max_drop:g}"
