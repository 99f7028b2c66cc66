"""The habits of detection code that break graphs, each with its rewrite."""

from ..recording import Frame
from .branches import branch_on_value, empty_check
from .loops import loop_over_detections
from .numpy_calls import numpy_round_trip
from .printing import printing
from .scalars import python_number
from .site import Fix, Site
from .suppression import hand_written_nms, loop_over_classes

__all__ = ["Fix", "heads_loop_around", "recognise"]

# The first that matches wins, so an idiom that spans a loop comes before those of the lines inside it.
_IDIOMS = (
    printing,
    hand_written_nms,
    loop_over_classes,
    empty_check,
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
