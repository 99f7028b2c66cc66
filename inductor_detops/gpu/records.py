"""The results of trials on disk: a file for each model of GPU and each version, and a line for each kernel."""

import contextlib
import functools
import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from .._compat.caches import FileLock
from .._compat.toolchain import cache_dir

DETERMINISTIC = " (deterministic)"  # Behind an op's name, its kernel for `torch.use_deterministic_algorithms`.


@dataclass(frozen=True)
class TrialResult:
    """A result that is not ``lasting`` may have come of circumstances, such as a full GPU, and is not kept."""

    accepted: bool
    reason: str
    lasting: bool = True


def as_line(kernel: str, result: TrialResult) -> str:
    """It begins a line too, in case the last writer was cut short."""
    return f"\n{json.dumps([kernel, asdict(result)])}\n"


def parse(text: str) -> dict[str, TrialResult]:
    """Lines that are damaged, or say something else, count as none."""
    found = {}
    for line in text.splitlines():
        with contextlib.suppress(ValueError, TypeError):
            kernel, fields = json.loads(line)
            found[kernel] = TrialResult(**fields)
    return found


def read(model: str) -> dict[str, TrialResult]:
    path = _path(model)
    return parse(path.read_text(errors="replace")) if path.exists() else {}


def add(model: str, kernel: str, result: TrialResult) -> None:
    """The caller holds the lock."""
    with _path(model).open("a") as file:
        file.write(as_line(kernel, result))


def lock() -> FileLock:
    """Of the processes of one job, the first tries and the others wait and read."""
    _folder().mkdir(parents=True, exist_ok=True)
    return FileLock(str(_folder() / "lock"))


def _folder() -> Path:
    return Path(cache_dir(), "detops_trials")


def _path(model: str) -> Path:
    return _folder() / f"{hashlib.sha256(f'{model} {_versions()}'.encode()).hexdigest()[:16]}.jsonl"


@functools.cache
def _versions() -> str:
    import torchvision
    import triton

    here = Path(__file__).parent
    paths = sorted([*here.glob("*.py"), *here.parent.glob("kernels/triton/*.py"), *here.parent.glob("ops/*.py")])
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    return f"{torch.__version__} {torchvision.__version__} {triton.__version__} {sources}"
