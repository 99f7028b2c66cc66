"""What speaks against a Triton kernel on a GPU. Each is tried when a graph first needs it, once for each model."""

import contextlib
import importlib.util
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from ..ops.definition import DEFINITIONS, OpDefinition
from ..ops.selection import GPU_TYPES
from . import records, speeds
from .process import TrialProcess
from .records import DETERMINISTIC, TrialResult

log = logging.getLogger(__package__)

_UNTIL_NEXT_TIME = (
    " The next process will try again, and this one adds no graph to the cache."
    ' Settings(gpu_kernels="triton") needs no trial.'
)


@dataclass
class _Knowledge:
    """This process's. A refusal is ``unforeseen`` if a compilation met it after its cache key had been computed."""

    by_model: dict[str, dict[str, TrialResult]] = field(default_factory=lambda: defaultdict(dict))
    unforeseen: bool = False


@dataclass
class _Round:
    """Trials that share their process, and the lock on the records."""

    held: contextlib.ExitStack
    processes: dict[torch.device, TrialProcess] = field(default_factory=dict)

    def process_for(self, device: torch.device) -> TrialProcess:
        if not self.processes:
            self.held.enter_context(records.lock())
        if device not in self.processes:
            self.processes[device] = self.held.enter_context(contextlib.closing(TrialProcess(device)))
        return self.processes[device]


_known = _Knowledge()
_round: ContextVar[_Round | None] = ContextVar("inductor_detops_trials", default=None)


def kernel_names() -> list[str]:
    """Each op with a kernel of the package's, and again if it has another for deterministic algorithms."""
    ops = [op for op in DEFINITIONS.values() if isinstance(op.triton, str)]
    ordered = [op.name + DETERMINISTIC for op in ops if op.is_backward and op.triton_is_deterministic]
    return [op.name for op in ops] + ordered


def objection(op: OpDefinition, device: torch.device) -> str | None:
    """Why the op's Triton kernel is not to run on this GPU. Trials know only the package's own kernels."""
    kernels = kernel_names()
    if op.name not in kernels:
        return None
    is_ordered = torch.are_deterministic_algorithms_enabled() and op.name + DETERMINISTIC in kernels
    kernel = op.name + DETERMINISTIC * is_ordered
    if slow := speeds.slowness(kernel, device):
        return slow
    result = result_of(kernel, device)
    return None if result.accepted else f"its Triton kernel did not pass its trial ({result.reason.rstrip('.')})"


@contextlib.contextmanager
def one_round() -> Iterator[_Round]:
    """The trials within it run in one process, which starts only if there is any and ends with it."""
    with contextlib.ExitStack() as held:
        current = _round.get() or _Round(held)
        held.callback(_round.reset, _round.set(current))
        yield current


def result_of(kernel: str, device: torch.device) -> TrialResult:
    """The same for the life of this process, so that the passes and the lowerings agree."""
    model = _model(device)
    known = _known.by_model[model]
    if kernel not in known:
        known[kernel] = records.read(model).get(kernel) or _try(kernel, device, model)
        _known.unforeseen |= not known[kernel].accepted
    return known[kernel]


def _try(kernel: str, device: torch.device, model: str) -> TrialResult:
    with one_round() as current:
        process = current.process_for(device)
        if found_meanwhile := records.read(model).get(kernel):
            return found_meanwhile
        result = process.run(kernel)
        if result.lasting:
            records.add(model, kernel, result)
    level, advice = logging.INFO if result.accepted else logging.WARNING, "" if result.lasting else _UNTIL_NEXT_TIME
    log.log(level, "The trial of %s on %s: %s%s", kernel, model, result.reason, advice)
    return result


def cache_token() -> str:
    """Each model of GPU in this process, with the kernels that are known to be wrong on it. Nothing is tried.

    Accepted kernels are left out, so that a trial which passes leaves the cached graphs valid.
    """
    wrong = {}
    for kind in GPU_TYPES:
        module = torch.get_device_module(kind)
        if module.is_initialized() and importlib.util.find_spec("triton"):
            for model in {_model(torch.device(kind, index)) for index in range(module.device_count())}:
                known = _known.by_model[model] = records.read(model) | _known.by_model[model]
                wrong[model] = sorted(name for name, result in known.items() if result.lasting and not result.accepted)
    return repr(sorted(wrong.items()))


def keys_are_complete() -> bool:
    """False once a graph may hold a fallback that its cache key does not account for."""
    return not _known.unforeseen


def _model(device: torch.device) -> str:
    return torch.get_device_module(device).get_device_name(device)
