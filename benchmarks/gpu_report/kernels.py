"""The stage ``kernels``: each against the CPU."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from inductor_detops.gpu import records, results, trial
from inductor_detops.ops.inputs import Scene
from tests.gpu_kernels.inputs import channels_last, map_tensors, moved
from tests.samples import DTYPES, OPS_BY_NAME, assert_matches

from . import calls
from .jobs import Job, Outcome
from .machine import Machine

Check = tuple[str, tuple[Any, ...], Callable[[Any], None]]  # A label, the arguments, and what asserts on the result.
_SECONDS = 180
_RUNS = 3  # A race need not show at once.
_TRIED = ("detops::batched_nms", "detops::multiscale_roi_align", "detops::paste_masks")


def _assert_close(actual: Any, expected: Any) -> None:
    difference = trial.difference(actual, expected)
    assert not difference, difference


def _from_the_table(kernel: str, dtype: torch.dtype, start: int, stop: int | None) -> Iterator[Check]:
    entry = OPS_BY_NAME[calls.definition_of(kernel).name]
    for index, args in itertools.islice(enumerate(entry.samples(dtype)), start, stop):
        yield f"sample {index} in {dtype}", args, functools.partial(assert_matches, expected=entry.reference(*args))


def filling(machine: Machine, kernel: str) -> Iterator[Check]:
    """An input like a detector's, which keeps many programs busy at once."""
    op = calls.definition_of(kernel)
    args = op.sample(Scene(machine.size_to_check))
    check = functools.partial(_assert_close, expected=calls.reference(op)(*args))
    yield "a detector's input", args, check
    yield "a detector's input, channels-last", channels_last(args), check


def usual(machine: Machine, kernel: str) -> Iterator[Check]:
    yield from list(filling(machine, kernel)) * (1 if machine.is_rehearsal else _RUNS)
    for dtype in DTYPES:
        yield from _from_the_table(kernel, dtype, 0, 1)


def unusual(machine: Machine, kernel: str) -> Iterator[Check]:
    """The rest of the tests' samples: views, empty inputs, odd sizes and the other options."""
    return _from_the_table(kernel, torch.float32, 1, 2 if machine.is_rehearsal else None)


def run_checks(machine: Machine, kernel: str, checks: Callable[[Machine, str], Iterator[Check]]) -> Outcome:
    machine.set_up()
    call, count, problems = calls.ours(kernel, machine.host()), 0, []
    for label, args, check in checks(machine, kernel):
        count += 1
        try:
            check(map_tensors(torch.Tensor.cpu, call(*moved(args, machine.device))))
        except AssertionError as error:
            problems.append(f"{label}: {' '.join(str(error).split())}")
        except Exception as error:
            raise RuntimeError(f"{label}: {type(error).__name__}: {error}") from error
    return Outcome({"inputs": count}, "\n".join(dict.fromkeys(problems)))


def _try(machine: Machine) -> Outcome:
    """The trial that ``gpu_kernels="auto"`` runs, with no record to go by."""
    if machine.is_rehearsal:
        found = {name: trial.judge(name, machine.host(), machine.size_to_check) for name in _TRIED}
        facts = {"stand_in": "The trial ran in the job's own process."}
    else:
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(records, "cache_dir", lambda: folder),
            results.one_round(),
        ):
            found, facts = {name: results.result_of(name, machine.device) for name in _TRIED}, {}
    problems = [f"{name}: {result.reason}" for name, result in found.items() if not result.accepted]
    return Outcome({"inputs": len(found), **facts}, "\n".join(problems))


def jobs(machine: Machine) -> Iterator[Job]:
    seconds = machine.patience(_SECONDS)
    yield Job("kernels", "the trial of three kernels", functools.partial(_try, machine), seconds, alone=True)
    for checks, suffix in ((usual, ""), (unusual, ", unusual inputs")):
        for kernel in results.kernel_names():
            yield Job("kernels", kernel + suffix, functools.partial(run_checks, machine, kernel, checks), seconds)
