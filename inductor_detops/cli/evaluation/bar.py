"""A progress bar, on standard error."""

import importlib.util
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def counted(items: Sequence[Item], activity: str) -> Iterator[Iterator[Item]]:
    """A bar on a terminal that has rich; a line now and then anywhere else."""
    if not (sys.stderr.isatty() and importlib.util.find_spec("rich")):
        yield _with_lines(items, activity)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        yield iter(display.track(items, description=activity))


def _with_lines(items: Sequence[Item], activity: str) -> Iterator[Item]:
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            print(f"{activity}: {done:,} of {len(items):,}", file=sys.stderr, flush=True)
            last = time.monotonic()
