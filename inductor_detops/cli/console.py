"""Messages and progress, on standard error. Results go to standard output as plain text."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(Exception):
    """Something the user gave cannot be used. The message names it and the cause."""


class CheckError(Exception):
    """The input was usable, but the work on it failed or gave a wrong result."""


@contextmanager
def as_input_error(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise InputError(str(error)) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: Path, *, folder: bool = False) -> None:
    """Refuse now what would fail after minutes of compiling. Nothing is created."""
    existing = next(part for part in (path.absolute(), *path.absolute().parents) if os.path.exists(part))
    must_be_folder = folder or existing != path.absolute()
    if existing.is_dir() != must_be_folder:
        raise InputError(f"cannot write {path}: {existing.name} is {'not ' * must_be_folder}a folder")
    if not os.access(existing, os.W_OK):
        raise InputError(f"cannot write {path}: Permission denied")


def describe(error: BaseException) -> str:
    """The type and the first line of what stands at the bottom of a chain of exceptions."""
    while error.__cause__ is not None:
        error = error.__cause__
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def complain(message: str) -> None:
    print(f"detops: {' '.join(message.splitlines())}", file=sys.stderr, flush=True)


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """A spinner and a clock on a terminal that has rich; one line anywhere else."""
    if not (sys.stderr.isatty() and importlib.util.find_spec("rich")):
        print(f"{activity} ...", file=sys.stderr, flush=True)
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        display.add_task(activity, total=None)
        yield
