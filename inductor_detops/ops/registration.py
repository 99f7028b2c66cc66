"""Hands the op definitions to the dispatcher: ours once and for good, torchvision's while the package is enabled."""

import functools
import importlib
from types import SimpleNamespace
from typing import Any

import torch

from .._compat.dispatcher import find_op, intercept_real_calls, overriding_kernels, temporary_library
from .._compat.export import is_building_a_package
from ..precision import POLICIES
from ..registry import Registry
from . import (
    deform_conv2d,
    eager,
    fakes_only,
    heatmap_peaks,
    multiscale_roi_align,
    nms,
    paste_masks,
    ps_roi_align,
    ps_roi_pool,
    roi_align,
    roi_pool,
)
from .definition import OpDefinition

_MODULES = (
    nms,
    roi_align,
    multiscale_roi_align,
    roi_pool,
    ps_roi_align,
    ps_roi_pool,
    deform_conv2d,
    paste_masks,
    heatmap_peaks,
    fakes_only,
)
DEFINITIONS: dict[str, OpDefinition] = {op.name: op for module in _MODULES for op in module.DEFINITIONS}
_installation = SimpleNamespace(present=False)


def _register_tracing(library: torch.library.Library, definition: OpDefinition) -> None:
    def fake(*args: Any) -> Any:
        if not _installation.present and is_building_a_package():
            raise RuntimeError(
                f"The program calls {definition.name}, but inductor_detops is not enabled. Its package would need "
                "Python to run, and could give wrong numbers. Call inductor_detops.enable() before building it."
            )
        definition.check(*args)
        return definition.fake(*args)

    torch.library.register_fake(definition.name, fake, lib=library, allow_override=True)
    if definition.backward:
        torch.library.register_autograd(
            definition.name, definition.backward, setup_context=definition.setup_context, lib=library
        )


@functools.cache
def define_own_ops() -> torch.library.Library:
    """These outlive ``disable()``: an exported program that names them has to keep working."""
    library = torch.library.Library("detops", "FRAGMENT")
    for definition in DEFINITIONS.values():
        if definition.schema:
            library.define(definition.name + definition.schema, tags=(torch.Tag.pt2_compliant_tag,))
            kernel = torch.compiler.disable(functools.partial(eager.run, definition, definition.eager))
            library.impl(definition.name, kernel, "CompositeExplicitAutograd")
            _register_tracing(library, definition)
    return library


def install(registry: Registry) -> None:
    registry.set_attr(_installation, "present", True)
    library = temporary_library(registry, "torchvision")
    with overriding_kernels():
        for definition in DEFINITIONS.values():
            if definition.schema:
                continue
            _register_tracing(library, definition)
            if definition.name in POLICIES:
                intercept_real_calls(library, find_op(definition.name), functools.partial(eager.run, definition))
                # The precision policy takes the place of torchvision's autocast rules, which differ between devices.
                for key in ("AutocastCPU", "AutocastCUDA", "AutocastXPU"):
                    library.impl(definition.name, torch.library.fallthrough_kernel, key)
    # For deterministic runs on a GPU, torchvision swaps the op for Python that holds every sample of every RoI at once.
    # The op is deterministic here when that is asked for.
    registry.set_attr(
        importlib.import_module("torchvision.ops.roi_align"), "_roi_align", torch.ops.torchvision.roi_align
    )
