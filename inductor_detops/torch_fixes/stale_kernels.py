"""Under tracing, a Python kernel that has been withdrawn is still called.

With a dispatch mode on, PyTorch finds such a kernel in a table that keeps only the last one registered for each op and
key. Destroying a library restores the dispatcher but not that table, so our derivatives would outlive ``disable()``.
Registering torchvision's again, and withdrawing those too, leaves both as they were. Older ones are in C++.
"""

import sys

import torch

from .._compat.dispatcher import overriding_kernels
from .fix import Registry, fix

_DERIVATIVES = "torchvision._autograd_registrations"


@fix(scoped=False, probe=lambda: _DERIVATIVES in sys.modules)
def apply(registry: Registry) -> None:
    registry.on_undo(_register_originals_again)  # Fixes are made first, so this is undone last.


def _register_originals_again() -> None:
    originals = sys.modules[_DERIVATIVES]
    with overriding_kernels(), torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        for op in (name[1:].removesuffix("_setup_context") for name in dir(originals) if "_setup_context" in name):
            backward, setup = (getattr(originals, f"_{op}_{part}") for part in ("backward", "setup_context"))
            torch.library.register_autograd(f"torchvision::{op}", backward, setup_context=setup, lib=library)
            refusal = originals._no_double_backward(op)
            torch.library.register_autograd(f"torchvision::_{op}_backward", refusal, lib=library)
