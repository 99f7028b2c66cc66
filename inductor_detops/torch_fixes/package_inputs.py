"""An AOTInductor package trusts that each input has the example's dtype, rank, fixed sizes and strides.

A decoded picture, whose channels lie side by side, gives wrong numbers without a word, and one of bytes is read past
its end. The checks behind ``AOTI_RUNTIME_CHECK_INPUTS`` are off by default, and skip strides that depend on a size.
With the fix a CPU's package refuses sizes that its program refuses, and copies an input whose layout alone differs.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sympy
from torch._inductor import config, ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.virtualized import V

from .fix import Registry, fix

_LARGEST = 2**63 - 1


@fix(report="https://github.com/pytorch/pytorch/issues/141115")
def apply(registry: Registry) -> None:
    registry.wrap(PythonWrapperCodegen, "codegen_inputs", _with_checks)


def first_dtype(source: str) -> str | None:
    """The dtype that a package's wrapper asks of its first input. PyTorch records it nowhere."""
    found = re.search(r'detops_input::check_kind\(0, .*"(torch\.\w+)"\);', source)
    return found[1] if found else None


def _with_checks(read_symbols: Callable[[Any], None], wrapper: Any) -> None:
    is_for_a_cpu = isinstance(wrapper, CppWrapperCpu) and wrapper.device == "cpu"
    if not is_for_a_cpu or not V.graph.aot_mode or V.graph.is_const_graph:
        read_symbols(wrapper)
        return
    if config.aot_inductor.use_minimal_arrayref_interface:
        raise ValueError(
            "With aot_inductor.use_minimal_arrayref_interface a package gets its inputs without their dtypes, and so "
            "cannot check them. Leave that option out."
        )
    wrapper.header.splice(Path(__file__).with_suffix(".h").read_text())
    inputs = [
        (f"{index}, {name}", name, tensor, f"aoti_torch_dtype_{str(tensor.get_dtype()).removeprefix('torch.')}()")
        for index, name in enumerate(V.graph.graph_inputs)
        if isinstance(tensor := V.graph.graph_inputs_original.get(name), ir.InputBuffer)
        and tensor.get_device_or_error().type == "cpu"
    ]
    for which, _, tensor, dtype in inputs:
        rank = len(tensor.get_size())
        wrapper.prefix.writeline(f'detops_input::check_kind({which}, {rank}, {dtype}, "{tensor.get_dtype()}");')
    read_symbols(wrapper)
    seen: set[sympy.Symbol] = set()
    for which, name, tensor, dtype in inputs:
        axes = ", ".join(_axis(*axis, seen) for axis in zip(tensor.get_size(), tensor.get_stride(), strict=True))
        written = str(name in V.graph.mutated_inputs).lower()
        wrapper.prefix.writeline(f"detops_input::conform({which}, {dtype}, {written}, {{{axes}}});")


def _axis(size: Any, stride: Any, seen: set[sympy.Symbol]) -> str:
    """A symbol has a range where it first appears. Any other size has one right value."""
    size, stride = (V.graph.sizevars.simplify(sympy.sympify(value)) for value in (size, stride))
    smallest = largest = size
    if size.is_Symbol and size not in seen:
        seen.add(size)
        bounds = V.graph.sizevars.shape_env.var_to_range[size]
        # Tracing assumes every size to be at least 2, so such a bound is not the user's, and export does not hold it.
        smallest, largest = bounds.lower if bounds.lower > 2 else 0, min(bounds.upper, _LARGEST)
    return "{" + ", ".join(cexpr(sympy.sympify(value)) for value in (smallest, largest, stride)) + "}"
