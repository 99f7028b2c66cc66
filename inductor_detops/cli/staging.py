"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from .console import InputError, check_writable, writing


@contextlib.contextmanager
def staged(target: Path, draft_name: str) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of ``target`` if the block succeeds and vanishes otherwise."""
    check_writable(target)
    real = Path(os.path.realpath(target))  # a link stays a link
    if os.path.lexists(real) and not real.is_file():
        raise InputError(f"cannot write {target}: it is not an ordinary file")
    with _unwinding_when_told_to_stop():
        with writing(target):
            # On the target's file system, where a rename is atomic. Missing folders are made only on success.
            nearest = next(filter(os.path.exists, real.parents))
            scratch = tempfile.TemporaryDirectory(prefix=".detops-", dir=nearest)
        with scratch as folder:
            draft = Path(folder, draft_name)
            yield draft
            with writing(target):
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
                if real.exists():
                    shutil.copymode(real, draft)
                real.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(real)


@contextlib.contextmanager
def _unwinding_when_told_to_stop() -> Iterator[None]:
    """By default these signals end Python on the spot, with no clean-up."""
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    with contextlib.ExitStack() as restore:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield
