"""A kernel whose parameters hold tuples, behind one whose parameters are all plain.

Triton can launch tuples, but Inductor's wrappers take only tensors, numbers and constants. The kernel that is launched
has a parameter ``x_0``, ``x_1`` ... for each item of a tuple ``x``, and does nothing but call the original.
"""

import functools
import linecache
from typing import Any

import triton
import triton.language as tl


def spread(name: str, value: Any) -> dict[str, Any]:
    """The plain arguments that stand for one that may be a list."""
    return {f"{name}_{index}": item for index, item in enumerate(value)} if isinstance(value, list) else {name: value}


def with_plain_parameters(kernel: Any, arguments: dict[str, Any]) -> Any:
    """For a kernel named ``_op``, one named ``detops_op``."""
    lengths = (len(value) if isinstance(value, list) else None for value in arguments.values())
    return _define(kernel, tuple(lengths))


@functools.cache
def _define(kernel: Any, lengths: tuple[int | None, ...]) -> Any:
    declared, passed = [], []
    for parameter, length in zip(kernel.params, lengths, strict=True):
        names = list(spread(parameter.name, None if length is None else [None] * length))
        declared += [f"{name}: tl.constexpr" if parameter.is_constexpr else name for name in names]
        passed.append(parameter.name if length is None else f"({', '.join(names)},)")
    name = f"detops{kernel.__name__}"
    source = f"def {name}({', '.join(declared)}):\n    {kernel.__name__}({', '.join(passed)})\n"

    # Triton reads a function's source through inspect. An entry with no time is never taken for stale.
    path = f"{name}_{'_'.join(str(length) for length in lengths if length)}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope = {"__name__": kernel.fn.__module__, "tl": tl, kernel.__name__: kernel}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])
