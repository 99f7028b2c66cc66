"""Put torchvision's meta kernels and derivatives back for tracing, once ours are withdrawn.

Under a dispatch mode, PyTorch finds a Python kernel in a table that keeps only the last one registered for each op and
key. Destroying a library restores the dispatcher but not that table, so stock ``torch.compile`` would go on calling a
fake that is gone. Registering the original again, and withdrawing that too, leaves both as they were.
"""

import torch
from torchvision import _autograd_registrations, _meta_registrations

from ..registry import Registry
from .dispatcher import overriding_kernels


def install(registry: Registry) -> None:
    """Goes before the overriding, so that it is undone after."""
    registry.on_undo(_register_originals_again)


def _register_originals_again() -> None:
    with overriding_kernels(), torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        for op in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d", "qroi_align"):
            for name in (op, f"_{op}_backward"):
                if original := getattr(_meta_registrations, f"meta_{name.lstrip('_')}", None):
                    library.impl(name, original, "Meta", allow_override=True)
            if backward := getattr(_autograd_registrations, f"_{op}_backward", None):
                setup = getattr(_autograd_registrations, f"_{op}_setup_context")
                torch.library.register_autograd(f"torchvision::{op}", backward, setup_context=setup, lib=library)
                refusal = _autograd_registrations._no_double_backward(op)
                torch.library.register_autograd(f"torchvision::_{op}_backward", refusal, lib=library)
