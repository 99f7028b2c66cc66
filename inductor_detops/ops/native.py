"""An op's C++ kernel on real tensors, with no graph. Inductor's toolchain builds it, and keeps it in its cache."""

import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._compat import toolchain
from .._compat.pytree import tree_leaves
from ..kernels.cpu.signature import OfTensors, Out
from .definition import OpDefinition

_built: dict[str, Callable[..., None]] = {}


@functools.cache
def can_build() -> bool:
    return toolchain.find_compiler() is not None and Path(sysconfig.get_path("include"), "Python.h").exists()


def run(definition: OpDefinition, *args: Any) -> Any:
    assert definition.header
    results = definition.fake(*args)
    outputs = definition.as_outputs(list(map(Out, tree_leaves(results))))
    signature = OfTensors(definition.short_name, (*args, *outputs), toolchain.DTYPE_TO_CPP)
    if signature.call not in _built:
        _built[signature.call] = toolchain.build_kernel(signature.types, signature.source_for_python(definition.header))
    _built[signature.call](*signature.tensors, *signature.integers)
    return results
