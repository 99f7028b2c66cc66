"""Fixes to PyTorch, one a file. A file says what the fault is, and goes with the last torch that has the fault."""

import pkgutil
from importlib import import_module

_NAMES = (found.name for found in pkgutil.iter_modules(__path__) if found.name != "fix")
FIXES = tuple(import_module(f".{name}", __name__).apply for name in _NAMES)
