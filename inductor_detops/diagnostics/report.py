"""The report, and its forms."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from .findings import Break, Export, Failure, Forecast, Note, OpPath, Recompilation, Timing

SCHEMA = 1


@dataclass(frozen=True, repr=False)
class Report:
    """What :func:`explain` found. Print it, show it in a notebook, or read its fields, which are those of its JSON."""

    name: str
    enabled: bool
    graphs: int = 0
    breaks: list[Break] = field(default_factory=list)
    if_enabled: Forecast | None = None
    timing: Timing | None = None
    recompilations: list[Recompilation] = field(default_factory=list)
    ops: list[OpPath] = field(default_factory=list)
    data_dependent_sizes: list[Note] = field(default_factory=list)
    low_precision: list[Note] = field(default_factory=list)
    export: Export | None = None
    error: Failure | None = None

    def to_json(self) -> str:
        return json.dumps(as_data(self), indent=2)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        from .page import render_page

        return render_page([self])

    def __repr__(self) -> str:
        from .text import render_text

        return render_text(self)

    def _repr_html_(self) -> str:
        from .page import render_fragment

        return render_fragment([self])


def as_data(report: Report) -> dict[str, Any]:
    return {"schema": SCHEMA, **dataclasses.asdict(report)}
