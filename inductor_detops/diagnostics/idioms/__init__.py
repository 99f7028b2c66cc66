"""The habits of detection code that break graphs, each with its rewrite."""

import ast

from ..recording import Frame
from .branches import branch_on_value, empty_check
from .loops import loop_over_detections
from .numpy_calls import numpy_round_trip
from .printing import printing
from .python_only import clock, union_test
from .scalars import python_number
from .shortcuts import count_limit, needless_filter
from .site import Fix, Site
from .suppression import hand_written_nms, loop_over_classes

__all__ = ["Fix", "heads_loop_around", "lines_ahead", "recognise"]

# The first that matches wins, so an idiom that spans a loop comes before those of the lines inside it.
_IDIOMS = (
    printing,
    clock,
    union_test,
    hand_written_nms,
    loop_over_classes,
    empty_check,
    needless_filter,
    count_limit,
    branch_on_value,
    numpy_round_trip,
    loop_over_detections,
    python_number,
)


def recognise(frame: Frame, kind: str, context: str) -> Fix | None:
    """The fix for a break of Dynamo's type ``kind`` at ``frame``, if its source shows a known idiom."""
    site = Site.find(frame, kind, context)
    if site is None:
        return None
    return next((fix for idiom in _IDIOMS if (fix := idiom(site))), None)


def heads_loop_around(head: Frame, inner: Frame) -> bool:
    site = Site.find(head, "", "") if head.file == inner.file else None
    if site is None or site.statement not in site.loops():
        return False
    return head.line <= inner.line <= (site.statement.end_lineno or 0)


def lines_ahead(frame: Frame) -> dict[int, str]:
    """The idioms below ``frame`` in its function, by line. They come from the syntax, for code that was not traced."""
    site, found = Site.find(frame, "", ""), {}
    for node in ast.walk(site.function) if site else ():
        if site and isinstance(node, ast.stmt) and node.lineno > frame.line:
            kind = "Data-dependent branching" if isinstance(node, ast.If) else ""
            later = site.moved_to(node, kind)
            fixes = (
                printing(later),
                clock(site.moved_to(node, "")),
                empty_check(later),
                needless_filter(later),
                count_limit(later),
            )
            if (fix := next(filter(None, fixes), None)) and fix.idiom:
                found[node.lineno] = fix.idiom
    return dict(sorted(found.items()))
