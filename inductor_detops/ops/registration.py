"""Hands the definitions to the dispatcher. An op with a schema is defined for good, since saved programs name it."""

import functools
from typing import Any

import torch

from .._compat.export import is_building_a_package
from .._core import scope
from . import eager
from .definition import DEFINITIONS, OpDefinition


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


def fake(definition: OpDefinition, *args: Any) -> Any:
    if is_building_a_package() and not scope.is_active():
        raise RuntimeError(
            f"The program calls {definition.name}, but inductor_detops is not enabled. Its package would need "
            "Python to run, and could give wrong numbers. Call inductor_detops.enable() before building it."
        )
    definition.check(*args)
    return definition.fake(*args)


def define(name: str, schema: str, definition: OpDefinition, kernel: Any) -> None:
    library = _library(name.partition("::")[0])
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, torch.compiler.disable(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(name, functools.partial(fake, definition), lib=library)
    register_derivative(name, definition, library)


def register_derivative(name: str, definition: OpDefinition, library: torch.library.Library) -> None:
    if definition.backward:
        torch.library.register_autograd(name, definition.backward, setup_context=definition.setup_context, lib=library)


def register_op(definition: OpDefinition) -> None:
    """Defines ``torch.ops.NAMESPACE.NAME``, and makes it known to every stage of the package."""
    if definition.name in DEFINITIONS:
        raise ValueError(f"register_op: {definition.name} is already registered.")
    if not (definition.schema and definition.decomposition) and not definition.name.startswith("torchvision::"):
        raise ValueError(f"register_op: {definition.name} needs a schema and a decomposition.")
    if definition.schema:
        kernel = functools.partial(eager.run, definition, definition.eager)
        define(definition.name, definition.schema, definition, kernel)
    DEFINITIONS[definition.name] = definition
