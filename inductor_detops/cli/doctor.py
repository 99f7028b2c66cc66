"""Check that this machine can compile, and say how to mend what cannot."""

import argparse
import importlib.util
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

from .. import __version__, environment
from ..errors import UnsupportedEnvironmentError
from .console import progress


class _Caution(Exception):
    """It works, but not as well as it could."""


@dataclass(frozen=True)
class _Check:
    name: str
    run: Callable[[], str]
    remedy: str  # for a failure that names none itself
    needs: tuple[str, ...] = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def main(arguments: argparse.Namespace) -> int:
    print(
        f"inductor_detops {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
    unusable: set[str] = set()
    for check in _CHECKS:
        if blockers := [name for name in check.needs if name in unusable]:
            verdict, detail = "skipped", f"needs {blockers[0]}"
        else:
            verdict, detail = _attempt(check)
        if verdict in ("skipped", "FAILED"):
            unusable.add(check.name)
        print(f"{verdict:<8}{check.name:<21}{detail}", flush=True)
    return 1 if unusable else 0


def _attempt(check: _Check) -> tuple[str, str]:
    try:
        return "ok", check.run()
    except _Caution as caution:
        return "note", str(caution)
    except UnsupportedEnvironmentError as error:
        return "FAILED", str(error)
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        # A compiler's own complaint lies far down in Inductor's message.
        cause = next((line for line in lines if "error: " in line), lines[0])
        return "FAILED", f"{type(error).__name__}: {cause.strip().rstrip('.')}. {check.remedy}"


def _cache() -> str:
    from .._compat.diagnostics_machine import cache_folder

    folder = cache_folder()
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(b"detops")
    if hasattr(os, "ST_NOEXEC") and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise OSError(f"{folder} is mounted noexec, so kernels built there cannot be loaded")
    return folder


def _compiler() -> str:
    answer = subprocess.run([environment.check_compiler(), "--version"], capture_output=True, text=True, check=True)
    return answer.stdout.partition("\n")[0]


def _vectors() -> str:
    from .._compat.diagnostics_machine import vector_instructions

    if found := vector_instructions():
        return found
    raise _Caution("none, so kernels run as scalar code. Unset ATEN_CPU_CAPABILITY, or use a newer C++ compiler.")


def _gpu() -> str:
    import torch

    if not torch.accelerator.is_available():
        return "none; the CPU kernels need none"
    kind = str(torch.accelerator.current_accelerator())
    module = torch.get_device_module(kind)
    name = module.get_device_name() if hasattr(module, "get_device_name") else kind
    if kind != "mps" and importlib.util.find_spec("triton") is None:
        raise _Caution(f"{name}, but Inductor cannot use it without Triton. Run: pip install triton")
    return name


def _compilation() -> str:
    import torch
    import torchvision

    from .._compat.diagnostics import compile_with_inductor
    from ..activation import enable
    from ..diagnostics.kernels import KernelLog

    def survivors(boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return boxes[torchvision.ops.nms(boxes, scores, 0.5)]

    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    scores = torch.tensor([0.8, 0.9, 0.7])
    log, start = KernelLog(), time.perf_counter()
    with progress("Compiling"), enable(), log.listening():
        found = torch.compile(survivors, backend=compile_with_inductor, fullgraph=True)(boxes, scores)
    if not torch.equal(found, survivors(boxes, scores)):
        raise RuntimeError("compiled NMS differs from eager")
    if [op.path for op in log.paths(())] != ["C++"]:
        raise RuntimeError("NMS ran without this package's kernel; is TORCHDYNAMO_DISABLE set?")
    return f"NMS as one graph on the C++ kernel, equal to eager ({time.perf_counter() - start:.0f} s)"


_CHECKS = (
    _Check("torch", environment.check_torch, "Run: pip install --force-reinstall torch torchvision"),
    _Check("cache folder", _cache, "Set TORCHINDUCTOR_CACHE_DIR to a folder that you can write to.", ("torch",)),
    # Importing torchvision imports Inductor, which fails without its folder.
    _Check("torchvision", environment.check_torchvision, "Reinstall it with torch.", ("torch", "cache folder")),
    _Check("C++ compiler", _compiler, "Set CXX to a working C++ compiler.", ("cache folder",)),
    _Check("vector instructions", _vectors, "Set CXX to a recent g++ or clang++.", ("C++ compiler",)),
    _Check("GPU", _gpu, "Check the GPU's driver, or hide the GPU with CUDA_VISIBLE_DEVICES=''.", ("torch",)),
    _Check(
        "compilation",
        _compilation,
        "Check that the compiler takes C++20 and finds Python.h (apt install python3-dev), and empty the cache folder.",
        ("torchvision", "C++ compiler"),
    ),
)
