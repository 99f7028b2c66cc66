"""What Inductor's caches must know about this package: its sources, its settings and the kernels it trusts."""

import functools
import hashlib
import inspect
import linecache
from pathlib import Path

import torch
import torchvision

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
    accepted = results.cache_token() if settings.gpu_kernels == "auto" else ""
    # Inductor's own key leaves out the instruction set, although the code that it caches is written for one.
    instructions = torch.backends.cpu.get_cpu_capability()
    versions = f"inductor_detops {_source_digest()} {_foreign_digest()} torchvision {torchvision.__version__}"
    return f"{versions} {instructions} {settings!r} {accepted} {[guess.holds for guess in current_guesses()]}"
