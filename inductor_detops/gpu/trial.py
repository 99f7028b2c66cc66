"""The trial of a Triton kernel: does it give what the op gives on the CPU?

A GPU's fallback is no judge. torchvision's CUDA ``nms`` rounds its threshold to fp32, and so differs on some ties.
"""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from .._compat.dispatcher import find_op
from .._compat.pytree import tree_leaves, tree_map_only
from .._core.registry import Registry
from ..kernels.triton.host import EagerHost
from ..ops.definition import DEFINITIONS
from ..ops.inputs import SMALL, Scene, Size
from ..ops.overriding import eager_ops
from .process import READY
from .records import DETERMINISTIC, TrialResult, as_line

_SUM_ERROR = 1e-4  # Of the largest value. Sums differ in their order.
# These have no type of their own. An error that is not known to be the kernel's may be the machine's, and may pass.
_KERNELS_FAULT = re.compile(r"illegal (memory access|instruction)|misaligned address|PassManager::run failed")


def difference(actual: Any, expected: Any) -> str | None:
    """How a kernel's results differ from the CPU's, if by more than the order of a sum explains."""
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        is_sum = wanted.is_floating_point() and wanted.numel()
        error = _SUM_ERROR * float(wanted.nan_to_num(0, 0, 0).abs().max()) if is_sum else 0
        try:
            torch.testing.assert_close(found.cpu(), wanted, rtol=0, atol=error)
        except AssertionError as mismatch:
            return " ".join(str(mismatch).split())
    return None


def _after_failure(error: Exception) -> TrialResult:
    lines = [line for line in str(error).splitlines() if line.strip()]
    # A device's error names its cause first, and Triton's compiler last.
    summary = " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))
    lasting = isinstance(error, CompilationError | OutOfResources) or bool(_KERNELS_FAULT.search(str(error)))
    return TrialResult(False, f"it failed to build or to run. {type(error).__name__}: {summary}", lasting)


def judge(kernel: str, host: EagerHost, size: Size) -> TrialResult:
    """The package's ops must be installed, so that an eager call is the reference."""
    definition = DEFINITIONS[kernel.removesuffix(DETERMINISTIC)]
    before = torch.are_deterministic_algorithms_enabled()
    try:
        on_cpu = definition.sample(Scene(size))  # type: ignore[misc]
        expected = find_op(definition.name)(*on_cpu)
        arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(host.device), on_cpu)
        torch.use_deterministic_algorithms(kernel.endswith(DETERMINISTIC))
        found = difference(definition.load("triton")(host, *arguments), expected)
    except Exception as error:
        return _after_failure(error)
    finally:
        torch.use_deterministic_algorithms(before)
    return TrialResult(False, f"its result is wrong. {found}") if found else TrialResult(True, "its result is right.")


def serve(decide: Callable[[str], TrialResult], use_device: Callable[[], object]) -> None:
    """Answers each name on the standard input, until that ends."""
    for kernel in map(str.strip, sys.stdin):
        if kernel != READY:
            result = decide(kernel)
        else:
            try:
                use_device()  # After a fault this raises, and the next kernel gets a fresh process, not the blame.
                result = TrialResult(True, "")
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                result = TrialResult(False, f"{type(error).__name__}: {first_line}", lasting=False)
        print(as_line(kernel, result), end="", flush=True)


def main(device_name: str) -> None:
    device = torch.device(device_name)
    torch.set_float32_matmul_precision("highest")
    eager_ops(Registry())

    def use_device() -> None:
        torch.get_device_module(device).set_device(device)
        torch.ones(1, device=device).item()

    serve(functools.partial(judge, host=EagerHost(device), size=SMALL), use_device)
