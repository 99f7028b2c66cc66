"""What Inductor's caches must know about this package: its sources, its settings and the kernels it refuses."""

import functools
import hashlib
import inspect
import linecache
from pathlib import Path
from typing import Any

import torch
import torchvision

from .._compat.caches import AOTAutogradCache, FxGraphCache
from .._core import scope
from .._core.registry import Registry
from .._core.settings import Settings
from ..gpu import results
from ..ops.definition import DEFINITIONS
from ..speculation.attempt import current_guesses


@functools.cache
def _source_digest() -> str:
    root = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.suffix in (".py", ".h"):
            digest.update(f"{path.relative_to(root).as_posix()}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


def _foreign_digest() -> str:
    """Of the ops from outside the package: their policies, and the files that hold their lowerings."""
    ops = [op for op in DEFINITIONS.values() if callable(op.decomposition)]
    files = [inspect.getfile(each) for op in ops for each in (op.cpp, op.triton) if inspect.isfunction(each)]
    texts = ["".join(linecache.getlines(file)) for file in files]
    return hashlib.sha256(repr([[(op.name, op.policy) for op in ops], texts]).encode()).hexdigest()


def cache_key(settings: Settings) -> str:
    refused = results.cache_token() if settings.gpu_kernels == "auto" else ""
    # Inductor's own key leaves out the instruction set, although the code that it caches is written for one.
    instructions = torch.backends.cpu.get_cpu_capability()
    versions = f"inductor_detops {_source_digest()} {_foreign_digest()} torchvision {torchvision.__version__}"
    return f"{versions} {instructions} {settings!r} {refused} {[guess.holds for guess in current_guesses()]}"


def uncached_fallbacks(registry: Registry) -> None:
    """Once a GPU kernel has not passed its trial, the process adds no graph to Inductor's or AOTAutograd's cache."""
    # A graph's key is computed before its trials. Saved under that key, a fallback would outlast its cause.
    registry.wrap(FxGraphCache, "_save_graph", _save)
    registry.wrap(AOTAutogradCache, "save", _save)


def _save(stock: Any, *args: Any, **kwargs: Any) -> None:
    if scope.current().gpu_kernels != "auto" or results.keys_are_complete():
        stock(*args, **kwargs)
