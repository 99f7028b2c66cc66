"""The report, and its forms."""

import dataclasses
import json
from typing import Any

from .findings import Findings
from .page import render_fragment, render_page
from .text import render_text

SCHEMA = 1


class Report(Findings):
    """What :func:`explain` found. Print it, show it in a notebook, or read its fields, which are those of its JSON."""

    def to_json(self) -> str:
        return json.dumps(as_data(self), indent=2)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return render_page([self])

    def __repr__(self) -> str:
        return render_text(self)

    def _repr_html_(self) -> str:
        return render_fragment([self])


def as_data(report: Report) -> dict[str, Any]:
    return {"schema": SCHEMA, **dataclasses.asdict(report)}
