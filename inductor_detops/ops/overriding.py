"""What the package changes about torchvision's own ops: in tracing, and under ``enable()`` in eager too."""

import functools
import importlib
from typing import Any

import torch

from .._compat.dispatcher import FakeImplHolder, Kernel, find_op, has_op, intercept_real_calls, overriding_kernels
from .._core.registry import Registry
from . import eager
from .definition import DEFINITIONS, OpDefinition
from .registration import fake, register_derivative


def torchvision_ops() -> list[OpDefinition]:
    """Those that this torchvision has."""
    return [op for op in DEFINITIONS.values() if not op.schema and has_op(op.name)]


def traced_ops(registry: Registry) -> None:
    """torchvision's ops are traced with our fake kernels and derivatives. A fake kernel of the user's own stays."""
    stock: Any = FakeImplHolder.kernel
    registry.set(FakeImplHolder, "kernel", stock.getter(registry.scoped(stock.fget, _fake)))
    for op in torchvision_ops():
        if op.backward:
            registry.wrap_traced(find_op(op.name), torch._C.DispatchKey.Autograd, _differentiable(op))


def _fake(stock: Any, holder: FakeImplHolder) -> Kernel | None:
    found, op = stock(holder), DEFINITIONS.get(holder.qualname)
    if op is None or op.schema or (found and "_meta_registrations.py" not in found.source):
        return found
    return Kernel(functools.partial(fake, op), __file__)


def _differentiable(op: OpDefinition) -> Any:
    def forward(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return find_op(op.name)(*args)

    methods: dict[str, Any] = {"forward": forward, "setup_context": op.setup_context, "backward": op.backward}
    function: Any = type(op.short_name, (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()})

    def kernel(stock: Any, *args: Any) -> Any:
        is_recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        return function.apply(*args) if is_recorded else forward(*args)

    return kernel


def deterministic_roi_align(registry: Registry) -> None:
    """With deterministic algorithms on a GPU, `roi_align` stays one op. torchvision's holds all samples at once."""
    # It asks this before it turns to its Python, which then rebinds its own name.
    registry.wrap(importlib.import_module("torchvision.ops.roi_align"), "is_compile_supported", lambda *_: False)


def eager_ops(registry: Registry) -> None:
    """Eager calls of torchvision's ops follow the precision policy in place of autocast's rules, survive any RoI, and
    have second derivatives. `ps_roi_pool` gets its true gradient."""
    library = registry.library("torchvision")
    with overriding_kernels():
        for op in torchvision_ops():
            register_derivative(op.name, op, library)
            if op.decomposition:
                intercept_real_calls(library, find_op(op.name), functools.partial(eager.run, op))
                for key in ("AutocastCPU", "AutocastCUDA", "AutocastXPU"):
                    library.impl(op.name, torch.library.fallthrough_kernel, key)
