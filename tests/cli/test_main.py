import io
import resource
import subprocess
import sys

import pytest

from inductor_detops.cli.console import progress


@pytest.mark.parametrize("command", [[], ["run"], ["explain"], ["export"], ["eval"], ["doctor"]])
def test_help_is_quick_and_imports_no_torch(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    argv = [sys.executable, "-X", "importtime", "-m", "inductor_detops", *command, "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.stdout.startswith("usage: detops")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not {"torch", "numpy", "rich", "PIL"} & imported
    # Processor time, which a busy machine does not stretch.
    assert after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime < 0.5


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("has_rich", [True, False])
def test_progress_shows_on_a_terminal_with_or_without_rich(monkeypatch, has_rich):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    with progress("Compiling [red].png"):
        pass
    assert "Compiling [red].png" in terminal.getvalue()
    assert ("\x1b[" in terminal.getvalue()) == has_rich
