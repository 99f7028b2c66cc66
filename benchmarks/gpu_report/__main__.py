"""Checks and times the package on this machine's GPU, into report.json, report.md and report.log."""

import argparse
import re
import sys
from pathlib import Path
from pkgutil import resolve_name

from .pool import Limits
from .report import ReportError
from .running import SECONDS_A_STAGE, STAGES, Run, set_up_process

_SECONDS_A_REHEARSED_STAGE = 3600


def _stages(text: str) -> list[str]:
    names = text.split("+")
    if unknown := [name for name in names if name not in STAGES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not a stage, which are {', '.join(STAGES)}")
    return list(dict.fromkeys(names))


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", type=_stages, metavar="STAGE", help=f"of {', '.join(STAGES)}; A+B runs two as one")
    add("--out", type=Path, help="the folder; by default out/gpu-report, or out/gpu-rehearsal")
    add("--rehearsal", action="store_true", help="on the CPU, with Triton's interpreter and tiny inputs")
    add("--only", default="", metavar="TEXT", help="only the jobs with this in their name, or with one of A|B")
    add("--again", action="store_true", help="also the jobs that have passed")
    add("--seconds", type=_positive, help=f"the time for a stage; by default {SECONDS_A_STAGE}")
    add("--processes", type=_positive, help="how many work at a time; by default one a core")
    return parser


def main() -> int:
    """0 if every job that was chosen has passed."""
    parser = _parser()
    options = parser.parse_args()
    set_up_process()
    from inductor_detops.activation.cache_key import _source_digest

    from .machine import Machine

    machine = Machine("cpu") if options.rehearsal else Machine.with_gpu()
    if machine is None:
        parser.exit(1, "There is no GPU on this machine. --rehearsal runs the stages without one.\n")
    folder = options.out or Path("out", "gpu-rehearsal" if options.rehearsal else "gpu-report")
    try:
        run = Run(folder, machine.describe(), _source_digest()[:12])
    except (ReportError, OSError) as error:
        parser.error(str(error))
    seconds = options.seconds or (_SECONDS_A_REHEARSED_STAGE if options.rehearsal else SECONDS_A_STAGE)
    turns = 1 if options.rehearsal else Limits.turns
    busy, alive = options.processes or machine.cores(), machine.room_for_processes()
    limits = Limits(seconds, busy, alive, turns, machine.patience(Limits.seconds_a_turn))
    wanted, chosen = re.compile("|".join(map(re.escape, options.only.split("|")))), []
    for together in options.stages or [[stage] for stage in STAGES]:
        jobs = [job for stage in together for job in resolve_name(f"{__package__}.{STAGES[stage]}")(machine)]
        run.expect(jobs)
        chosen += (jobs := [job for job in jobs if wanted.search(job.name)])
        run.run(jobs, limits, options.again)
    if options.only and not chosen:
        parser.error(f"no job has {options.only!r} in its name. {folder / 'report.md'} lists them.")
    print(f"The report is {folder / 'report.md'}.")
    return int(not all(map(run.report.has, chosen)))


if __name__ == "__main__":
    sys.exit(main())
