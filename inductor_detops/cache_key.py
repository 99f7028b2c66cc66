"""What Inductor's caches must know about this package: its sources, its settings and the kernels it trusts."""

import functools
import hashlib
from pathlib import Path

import torch
import torchvision

from .gpu import verdicts
from .settings import Settings


@functools.cache
def _source_digest() -> str:
    root = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.suffix in (".py", ".h"):
            digest.update(f"{path.relative_to(root).as_posix()}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


def cache_key(settings: Settings) -> str:
    accepted = verdicts.cache_token() if settings.gpu_kernels == "auto" else ""
    # Inductor's own key leaves out the instruction set, although the code that it caches is written for one.
    instructions = torch.backends.cpu.get_cpu_capability()
    versions = f"inductor_detops {_source_digest()} torchvision {torchvision.__version__}"
    return f"{versions} {instructions} {settings!r} {accepted}"
