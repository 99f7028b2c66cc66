"""What the stages run on: a GPU, or for a rehearsal the CPU with Triton's interpreter."""

import contextlib
import importlib.util
import os
import platform
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from inductor_detops.gpu.speeds import architecture
from inductor_detops.ops.inputs import FULL, SMALL, Size
from inductor_detops.ops.selection import GPU_TYPES
from tests.samples.implementations import TINY

HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None
_BYTES_A_PROCESS = 3 * 2**30


class _ClockEvent:
    def __init__(self, enable_timing: bool) -> None:
        self.moment = 0.0

    def record(self) -> None:
        self.moment = time.perf_counter()

    def elapsed_time(self, end: "_ClockEvent") -> float:
        return 1000 * (end.moment - self.moment)


_IN_PLACE_OF_A_GPU = SimpleNamespace(Event=_ClockEvent, synchronize=lambda: None, empty_cache=lambda: None)


@dataclass(frozen=True)
class Machine:
    """``kind`` is a type of device, and "cpu" makes a rehearsal. The first GPU of the type is used."""

    kind: str

    @classmethod
    def with_gpu(cls) -> "Machine | None":
        return next((cls(kind) for kind in GPU_TYPES if torch.get_device_module(kind).is_available()), None)

    @property
    def is_rehearsal(self) -> bool:
        return self.kind == "cpu"

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.is_rehearsal else torch.device(self.kind, 0)

    @property
    def module(self) -> Any:
        return _IN_PLACE_OF_A_GPU if self.is_rehearsal else torch.get_device_module(self.kind)

    @property
    def size_to_check(self) -> Size:
        return TINY if self.is_rehearsal else SMALL

    @property
    def size_to_time(self) -> Size:
        return TINY if self.is_rehearsal else FULL

    def patience(self, seconds: float) -> float:
        """The interpreter is slow."""
        return seconds * (5 if self.is_rehearsal else 1)

    def set_up(self) -> None:
        """In a job's process. Each has one core, and TF32 would hide small errors."""
        torch.set_num_threads(1)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False

    def host(self) -> Any:
        if self.is_rehearsal:
            from tests.gpu_kernels.interpreter import InterpreterHost

            return InterpreterHost()
        from inductor_detops.kernels.triton.host import EagerHost

        return EagerHost(self.device)

    @contextlib.contextmanager
    def compiling_as_for_a_gpu(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            if self.is_rehearsal:
                from tests.gpu_kernels.wrappers import triton_on_cpu

                patches.enter_context(triton_on_cpu())
                patches.enter_context(mock.patch("inductor_detops.padding.on_gpu.PADDED_ON", ("cpu",)))
            yield

    def cores(self) -> int:
        return len(os.sched_getaffinity(0))

    def room_for_processes(self) -> int:
        """By the memory of the host and of the GPU."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if not self.is_rehearsal:
            memory = min(memory, self.module.get_device_properties(self.device).total_memory)
        return max(memory // _BYTES_A_PROCESS, 1)

    def describe(self) -> dict[str, Any]:
        import triton

        return {
            "rehearsal": self.is_rehearsal,
            "card": None if self.is_rehearsal else self.module.get_device_name(self.device),
            "architecture": None if self.is_rehearsal else architecture(self.device),
            "versions": {
                "torch": str(torch.__version__),
                "torchvision": importlib.import_module("torchvision").__version__ if HAS_TORCHVISION else None,
                "Triton": triton.__version__,
                "CUDA": torch.version.cuda,
                "ROCm": torch.version.hip,
                "Python": platform.python_version(),
            },
        }
