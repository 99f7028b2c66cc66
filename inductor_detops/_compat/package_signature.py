"""The nesting of a loaded AOTInductor package's arguments and results, which only its loader knows."""

from typing import Any

from torch.utils._pytree import TreeSpec, treespec_loads


def call_spec_of(package: Any) -> list[TreeSpec]:
    """As ``ExportedProgram.call_spec``."""
    return [treespec_loads(text) for text in package.loader.get_call_spec()]
