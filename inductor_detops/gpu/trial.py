"""The trial of a Triton kernel: right by torchvision's CPU kernel, and no slower than what would run in its place."""

import faulthandler
import functools
from collections.abc import Callable
from typing import Any

import torch

from .._compat.dispatcher import find_op
from .._compat.pytree import tree_leaves, tree_map_only
from ..kernels.triton import KERNELS
from ..kernels.triton.host import EagerHost
from ..ops import registration
from ..passes.expand_pyramid import EXPANSIONS
from ..registry import Registry
from .timing import device_milliseconds
from .verdicts import DETERMINISTIC, Verdict, as_line
from .workloads import SMALL, Size, workload

_SECONDS_FOR_ONE = 180
_SUM_ERROR = 1e-4  # Of the largest value. Sums differ in their order.


def _difference(actual: Any, expected: Any) -> str | None:
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        error = _SUM_ERROR * float(wanted.abs().max()) if wanted.is_floating_point() else 0
        try:
            torch.testing.assert_close(found.cpu(), wanted, rtol=0, atol=error)
        except AssertionError as difference:
            return " ".join(str(difference).split())
    return None


def _after_failure(accepted: bool, finding: str, error: Exception) -> Verdict:
    lines = [line for line in str(error).splitlines() if line.strip()]
    # A device's error names its cause first, and Triton's compiler last.
    summary = " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))
    lasting = not isinstance(error, torch.OutOfMemoryError | OSError)
    return Verdict(accepted, f"{finding} {type(error).__name__}: {summary}", lasting)


def judge(name: str, host: EagerHost, size: Size, milliseconds: Callable[[Callable[[], object]], float]) -> Verdict:
    """The package's ops must be installed, so that an eager call is the reference and the fallback."""
    op, on_cpu = find_op(name), workload(name, size, "cpu")
    expected = op(*on_cpu)
    try:
        arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(host.device), on_cpu)
        ours = functools.partial(KERNELS[name], host, *arguments)
        if difference := _difference(ours(), expected):
            return Verdict(False, f"its result is wrong. {difference}")
        our_time = milliseconds(ours)
    except Exception as error:
        return _after_failure(False, "it failed to build or to run.", error)
    try:
        their_time = milliseconds(functools.partial(EXPANSIONS.get(name, op), *arguments))
    except Exception as error:
        return _after_failure(True, "it is right, and the fallback failed.", error)
    return Verdict(our_time <= their_time, f"it took {our_time:.3f} ms, and the fallback {their_time:.3f} ms.")


def run_trials(
    results: str, names: list[str], decide: Callable[[str], Verdict], check_device: Callable[[], Any]
) -> None:
    """Each trial is first recorded as fatal, which stands if the process does not live to say otherwise."""
    with open(results, "a", buffering=1) as file:
        for name in names:
            check_device()  # After a fault this raises, and the next kernel gets a fresh process instead of the blame.
            file.write(as_line(name, Verdict(False, "its trial hung or ended the process.")))
            faulthandler.dump_traceback_later(_SECONDS_FOR_ONE, exit=True)
            torch.use_deterministic_algorithms(name.endswith(DETERMINISTIC))
            file.write(as_line(name, decide(name.removesuffix(DETERMINISTIC))))
    faulthandler.cancel_dump_traceback_later()


def main(device_name: str, results: str, names: list[str]) -> None:
    device = torch.device(device_name)
    torch.get_device_module(device).set_device(device)
    torch.set_float32_matmul_precision("highest")
    registration.install(Registry())
    milliseconds = functools.partial(device_milliseconds, device=device)
    run_trials(
        results,
        names,
        lambda name: judge(name, EagerHost(device), SMALL, milliseconds),
        lambda: torch.ones(1, device=device).item(),
    )
