"""Each Triton kernel against torchvision on this machine's GPU: the GPU report's stage ``speed``, printed.

It needs only torch and triton. Without torchvision, and for the ops that it lacks, the rivals are our decompositions.
"""

import argparse
import tempfile
from pathlib import Path

from .gpu_report.machine import Machine
from .gpu_report.pool import Limits
from .gpu_report.running import Run, set_up_process

_SECONDS = 3600


def table(machine: Machine, repeats: int, channels_last: bool) -> str:
    from .gpu_report import speed  # It needs Triton.

    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), machine.describe(), "", ["speed"])
        limits = Limits(_SECONDS, machine.cores(), machine.room_for_processes())
        run.run(list(speed.jobs(machine, repeats, channels_last)), limits)
        return run.page()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels-last", action="store_true", help="for each op's first input; the default is NCHW")
    parser.add_argument("--repeats", type=int, default=21, choices=range(1, 1001), metavar="1..1000")
    options, machine = parser.parse_args(), Machine.with_gpu()
    if machine is None:
        print("Skipped: there is no GPU on this machine.")
        return
    set_up_process()
    print(table(machine, options.repeats, options.channels_last))
    print(f"fp32, {'channels-last' if options.channels_last else 'NCHW'}, {machine.size_to_time}.")


if __name__ == "__main__":
    main()
