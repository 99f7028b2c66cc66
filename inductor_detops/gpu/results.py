"""The result of each Triton kernel's trial, reached once for each model of GPU and each version, and kept on disk.

Trials run in a process of their own. A kernel that faults spoils the GPU's context for good, and one that hangs takes
its process with it; neither may happen to the user's.
"""

import contextlib
import functools
import hashlib
import importlib.util
import json
import logging
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from .._compat.toolchain import cache_dir
from .._compat.triton import FileLock
from ..ops.definition import DEFINITIONS, OpDefinition
from ..ops.selection import GPU_TYPES

log = logging.getLogger(__package__)

DETERMINISTIC = " (deterministic)"
_MAIN = "inductor_detops.gpu.trial"
_SECONDS_FOR_ALL = 1800  # Each trial has a shorter limit of its own.


@dataclass(frozen=True)
class TrialResult:
    """A result that is not ``lasting`` came of circumstances, such as a full GPU, and is not kept on disk."""

    accepted: bool
    reason: str
    lasting: bool = True


def trial_names() -> list[str]:
    """An op, or an op that has another kernel under ``torch.use_deterministic_algorithms``."""
    ops = [op for op in DEFINITIONS.values() if isinstance(op.triton, str)]
    ordered = [op.name + DETERMINISTIC for op in ops if op.is_backward and op.triton_is_deterministic]
    return [op.name for op in ops] + ordered


def objection(op: OpDefinition, device: torch.device) -> str | None:
    """Why the op's Triton kernel is not to run on this GPU. Trials know only the package's own kernels."""
    found = results_for(device)
    deterministic = torch.are_deterministic_algorithms_enabled() and op.name + DETERMINISTIC in found
    result = found.get(op.name + DETERMINISTIC * deterministic)
    return result.reason if result and not result.accepted else None


def cache_token() -> str:
    """What was accepted on each model of GPU in this process. A process that has not touched a GPU tries nothing."""
    accepted = {}
    for kind in GPU_TYPES:
        module = torch.get_device_module(kind)
        if module.is_initialized() and importlib.util.find_spec("triton"):
            # The current device first: of several that are alike, it is the one that this process may load.
            for index in (module.current_device(), *range(module.device_count())):
                device = torch.device(kind, index)
                accepted[_model(device)] = [name for name, result in results_for(device).items() if result.accepted]
    return repr(sorted(accepted.items()))


_by_model: dict[str, dict[str, TrialResult]] = {}


def results_for(device: torch.device) -> dict[str, TrialResult]:
    model = _model(device)
    if model not in _by_model:
        _by_model[model] = _load_or_try(device, model)
        for name, result in _by_model[model].items():
            if result.accepted:
                log.info("%s on %s uses its Triton kernel: %s", name, model, result.reason)
            else:
                log.warning("%s on %s does not use its Triton kernel: %s", name, model, result.reason)
    return _by_model[model]


def _model(device: torch.device) -> str:
    return torch.get_device_module(device).get_device_name(device)


@functools.cache
def _versions() -> str:
    import torchvision
    import triton

    here = Path(__file__).parent
    paths = sorted([*here.glob("*.py"), *here.parent.glob("kernels/triton/*.py"), *here.parent.glob("ops/*.py")])
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    return f"{torch.__version__} {torchvision.__version__} {triton.__version__} {sources}"


def _load_or_try(device: torch.device, model: str) -> dict[str, TrialResult]:
    digest = hashlib.sha256(f"{model} {_versions()}".encode()).hexdigest()[:16]
    record = Path(cache_dir(), "detops_trials", f"{digest}.jsonl")
    record.parent.mkdir(parents=True, exist_ok=True)
    # Of the processes of one job, the first tries and the others wait and read.
    with FileLock(f"{record}.lock"):
        found, names = _read(record), trial_names()
        if missing := [name for name in names if name not in found]:
            log.warning('Trying the Triton kernels on %s, once. Settings(gpu_kernels="triton") skips this.', model)
            found |= _try(device, missing)
            record.write_text("".join(as_line(name, result) for name, result in found.items() if result.lasting))
    return {name: found[name] for name in names}


def as_line(name: str, result: TrialResult) -> str:
    return json.dumps([name, asdict(result)]) + "\n"


def _read(record: Path) -> dict[str, TrialResult]:
    """The last line about a trial counts. One that is damaged counts as none."""
    found = {}
    for line in record.read_text(errors="replace").splitlines() if record.exists() else ():
        with contextlib.suppress(ValueError, TypeError):
            name, fields = json.loads(line)
            found[name] = TrialResult(**fields)
    return found


def _try(device: torch.device, names: list[str]) -> dict[str, TrialResult]:
    """Starts the trials, and starts them again behind each that ends their process."""
    found: dict[str, TrialResult] = {}
    while pending := [name for name in names if name not in found]:
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results")
            complaint = _run_process(str(device), str(results), pending)
            reached = _read(results)
        refusal = TrialResult(False, f"its trial could not start ({complaint}).", lasting=False)
        found |= reached or dict.fromkeys(pending, refusal)
    return found


def _run_process(*arguments: object) -> str:
    """Returns the last line of its error output."""
    program = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {_MAIN} import main; main(*{arguments!r})"
    try:
        done = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, errors="replace", timeout=_SECONDS_FOR_ALL
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return type(error).__name__
    return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
