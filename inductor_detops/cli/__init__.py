"""The ``detops`` command. No module that defines arguments imports torch, so ``--help`` answers at once."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._core.errors import UnsupportedEnvironmentError
from ..activation import environment
from . import doctor, explain, export, run
from .console import CheckError, InputError, complain
from .evaluation import command as evaluation

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 for success, 1 for a check that failed, and 2 for input or an installation that cannot be used."""
    parser = argparse.ArgumentParser(prog="detops", description="Compile object detectors to one graph.")
    parser.add_argument("--version", action="version", version=f"detops {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    modules = {"run": run, "explain": explain, "export": export, "eval": evaluation, "doctor": doctor}
    for name, command in modules.items():
        summary = command.__doc__ or ""
        subparser = commands.add_parser(name, help=summary[:1].lower() + summary[1:-1], description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(command=command.main)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names and source lines can hold any character
    try:
        if arguments.command is not doctor.main:
            environment.check_torch()
            environment.check_torchvision()
        status: int = arguments.command(arguments)
        sys.stdout.flush()
    except (InputError, UnsupportedEnvironmentError) as error:
        complain(str(error))
        return 2
    except CheckError as error:
        complain(str(error))
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        return 141
    except KeyboardInterrupt:
        return 130
    return status
