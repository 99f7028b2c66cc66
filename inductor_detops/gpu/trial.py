"""The trial of a Triton kernel: right by torchvision's CPU kernel, and no slower than what would run in its place."""

import faulthandler
import functools
from collections.abc import Callable
from typing import Any

import torch

from .._compat.dispatcher import find_op
from .._compat.pytree import tree_leaves, tree_map_only
from .._core.registry import Registry
from ..kernels.triton.host import EagerHost
from ..ops.definition import DEFINITIONS
from ..ops.inputs import SMALL, Scene, Size
from ..ops.overriding import eager_ops
from .results import DETERMINISTIC, TrialResult, as_line
from .timing import device_milliseconds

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


def _after_failure(accepted: bool, finding: str, error: Exception) -> TrialResult:
    lines = [line for line in str(error).splitlines() if line.strip()]
    # A device's error names its cause first, and Triton's compiler last.
    summary = " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))
    lasting = not isinstance(error, torch.OutOfMemoryError | OSError)
    return TrialResult(accepted, f"{finding} {type(error).__name__}: {summary}", lasting)


def judge(name: str, host: EagerHost, size: Size, milliseconds: Callable[[Callable[[], object]], float]) -> TrialResult:
    """The package's ops must be installed, so that an eager call is the reference and the fallback."""
    op, definition = find_op(name), DEFINITIONS[name]
    on_cpu = definition.sample(Scene(size))  # type: ignore[misc]
    expected = op(*on_cpu)
    try:
        arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(host.device), on_cpu)
        ours = functools.partial(definition.load("triton"), host, *arguments)
        if difference := _difference(ours(), expected):
            return TrialResult(False, f"its result is wrong. {difference}")
        our_time = milliseconds(ours)
    except Exception as error:
        return _after_failure(False, "it failed to build or to run.", error)
    try:
        their_time = milliseconds(functools.partial(definition.on_gpu or op, *arguments))
    except Exception as error:
        return _after_failure(True, "it is right, and the fallback failed.", error)
    return TrialResult(our_time <= their_time, f"it took {our_time:.3f} ms, and the fallback {their_time:.3f} ms.")


def run_trials(
    results: str, names: list[str], decide: Callable[[str], TrialResult], check_device: Callable[[], Any]
) -> None:
    """Each trial is first recorded as fatal, which stands if the process does not live to say otherwise."""
    with open(results, "a", buffering=1) as file:
        for name in names:
            check_device()  # After a fault this raises, and the next kernel gets a fresh process instead of the blame.
            file.write(as_line(name, TrialResult(False, "its trial hung or ended the process.")))
            faulthandler.dump_traceback_later(_SECONDS_FOR_ONE, exit=True)
            torch.use_deterministic_algorithms(name.endswith(DETERMINISTIC))
            file.write(as_line(name, decide(name.removesuffix(DETERMINISTIC))))
    faulthandler.cancel_dump_traceback_later()


def main(device_name: str, results: str, names: list[str]) -> None:
    device = torch.device(device_name)
    torch.get_device_module(device).set_device(device)
    torch.set_float32_matmul_precision("highest")
    eager_ops(Registry())
    milliseconds = functools.partial(device_milliseconds, device=device)

    def decide(name: str) -> TrialResult:
        return judge(name, EagerHost(device), SMALL, milliseconds)

    run_trials(results, names, decide, lambda: torch.ones(1, device=device).item())
