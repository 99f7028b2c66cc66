"""Assertions for a model's own test suite."""

from collections.abc import Callable
from typing import Any

from .._compat.diagnostics import uncompiled
from ..diagnostics.explaining import Subject, report_on, state_of

__all__ = ["assert_one_graph"]


def assert_one_graph(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raise ``AssertionError``, with the report as its message, unless ``fn(*args, **kwargs)`` is one whole graph.

    It checks the present state, enabled or not, and runs only Dynamo, so it needs no C++ compilation. An exception
    that ``fn`` raises in eager is passed on as it is.
    """
    __tracebackhide__ = True
    subject = Subject(uncompiled(fn), [args], kwargs)
    subject.run_eagerly()
    with state_of(fn):
        report = report_on(subject, measure=False)
    if report.error or report.breaks or report.graphs != 1:
        raise AssertionError(f"expected one graph and no breaks\n\n{report}")
