"""Check that this machine can compile, and say how to fix what cannot."""

import argparse
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

from .. import __version__
from .._core.errors import UnsupportedEnvironmentError
from ..activation import environment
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
            status, detail = "skipped", f"needs {blockers[0]}"
        else:
            status, detail = _attempt(check)
        if status in ("skipped", "FAILED"):
            unusable.add(check.name)
        print(f"{status:<8}{check.name:<21}{detail}", flush=True)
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
    from .._compat.toolchain import cache_dir  # Importing Inductor makes the folder, and raises if it cannot.

    folder = cache_dir()
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(b"detops")
    if hasattr(os, "ST_NOEXEC") and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise OSError(f"{folder} is mounted noexec, so kernels built there cannot be loaded")
    return folder


def _compiler() -> str:
    answer = subprocess.run([environment.check_compiler(), "--version"], capture_output=True, text=True, check=True)
    return answer.stdout.partition("\n")[0]


def _vectors() -> str:
    from .._compat.toolchain import vector_instructions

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


def _ops() -> str:
    import torch

    from .._core.settings import Settings
    from ..ops.definition import DEFINITIONS
    from ..ops.selection import select

    ops = [op for op in DEFINITIONS.values() if not op.is_backward]
    ours = [op.short_name for op in ops if select(op, torch.device("cpu"), Settings()).is_ours]
    return f"C++ kernels for {', '.join(ours)}"


def _stand_ins() -> str:
    """Those of the libraries that are imported. Importing another could fail, or take long."""
    from ..integrations import torchvision  # noqa: F401 (it registers itself)
    from ..integrations.integration import INTEGRATIONS

    imported = [known for known in INTEGRATIONS if known.library in sys.modules]
    for known in imported:
        if unfit := [stand_in.target for stand_in in known.stand_ins if stand_in.survey()[1]]:
            raise _Caution(f"the graph may break in {', '.join(unfit)}. Install {known.library} {known.versions}.")
    return ", ".join(f"all {len(known.stand_ins)} fit {known.library}" for known in imported)


def _compilation() -> str:
    import torch
    import torchvision

    from .._compat.diagnostics import compile_with_inductor
    from ..activation.compiling import compile
    from ..diagnostics.kernels import KernelLog

    def survivors(boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return boxes[torchvision.ops.nms(boxes, scores, 0.5)]

    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    scores = torch.tensor([0.8, 0.9, 0.7])
    log, start = KernelLog(), time.perf_counter()
    with progress("Compiling"), log.listening():
        found = compile(survivors, backend=compile_with_inductor, fullgraph=True)(boxes, scores)
    if not torch.equal(found, survivors(boxes, scores)):
        raise RuntimeError("compiled NMS differs from eager")
    if [op.path for op in log.paths(())] != ["C++"]:
        raise RuntimeError("NMS ran without this package's kernel; is TORCHDYNAMO_DISABLE set?")
    return f"NMS as one graph on the C++ kernel, equal to eager ({time.perf_counter() - start:.0f} s)"


_NO_BUILD = "Check that the compiler is recent and finds Python.h (apt install python3-dev), and empty the cache."
_CHECKS = (
    _Check("torch", environment.check_torch, "Run: pip install --force-reinstall torch torchvision"),
    _Check("cache folder", _cache, "Set TORCHINDUCTOR_CACHE_DIR to a folder that you can write to.", ("torch",)),
    # Importing torchvision imports Inductor, which fails without its folder.
    _Check("torchvision", environment.check_torchvision, "Reinstall it with torch.", ("torch", "cache folder")),
    _Check("C++ compiler", _compiler, "Set CXX to a working C++ compiler.", ("cache folder",)),
    _Check("vector instructions", _vectors, "Set CXX to a recent g++ or clang++.", ("C++ compiler",)),
    _Check("GPU", _gpu, "Check the GPU's driver, or hide the GPU with CUDA_VISIBLE_DEVICES=''.", ("torch",)),
    _Check("ops", _ops, "Reinstall inductor_detops.", ("torchvision",)),
    _Check("stand-ins", _stand_ins, "Reinstall torchvision.", ("torchvision",)),
    _Check("compilation", _compilation, _NO_BUILD, ("torchvision", "C++ compiler")),
)
