"""An IR node that calls a function template from ``kernels/cpu``, under the Python wrapper and the C++ wrapper alike.

Sizes, strides and options are all passed at run time, so a kernel is built once for each combination of dtypes.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch

from .._compat.inductor import DTYPE_TO_CPP, V, ir
from ..kernels.cpu import standalone_source
from .buffers import realized

_ENTRY = "DETOPS_ENTRY_POINT"


@dataclass(frozen=True)
class Out:
    """Marks a buffer that the kernel writes."""

    buffer: Any


class _Signature:
    """Flattens arguments into the pointers and int64s that Inductor's bindings can pass, and back again in C++."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.written: list[Any] = []
        self.pointer_types: list[str] = []
        self.integers: list[sympy.Expr] = []

    def add(self, value: Any) -> str:
        """Returns the C++ expression that rebuilds ``value``."""
        if value is None:
            return "detops::Absent{}"
        if isinstance(value, torch.dtype):
            return f"{DTYPE_TO_CPP[value]}{{}}"
        if isinstance(value, list | tuple):
            return f"std::array{{{', '.join(map(self.add, value))}}}"
        if isinstance(value, Out):
            return self._add_tensor(value.buffer, written=True)
        if isinstance(value, ir.IRNode):
            return self._add_tensor(value, written=False)
        if isinstance(value, float):
            # There is no binding for a double. Adding zero turns -0.0, whose bits are no C++ literal, into 0.0.
            return f"detops::bit_cast<double>({self.add(*struct.unpack('q', struct.pack('d', value + 0.0)))})"
        self.integers.append(sympy.sympify(int(value) if isinstance(value, bool) else value))
        return f"i{len(self.integers) - 1}"

    def _add_tensor(self, tensor: Any, written: bool) -> str:
        tensor = ir.ExternKernel.unwrap_storage_for_input(realized(tensor))
        element = ("" if written else "const ") + DTYPE_TO_CPP[tensor.get_dtype()]
        self.tensors.append(tensor)
        self.pointer_types.append(f"{element}*")
        if written:
            self.written.append(tensor)
        sizes, strides = (", ".join(map(self.add, values)) for values in (tensor.get_size(), tensor.get_stride()))
        return (
            f"detops::View<{element}, {len(tensor.get_size())}>{{t{len(self.tensors) - 1}, {{{sizes}}}, {{{strides}}}}}"
        )


class _CppCall(ir.ExternKernel):
    def __init__(self, header: str | Path, function: str, args: tuple[Any, ...]) -> None:
        signature = _Signature()
        call = f"detops::{function}(\n      " + ",\n      ".join(map(signature.add, args)) + ");"
        self.function = function
        self.types = signature.pointer_types + ["const int64_t"] * len(signature.integers)
        names = [f"t{i}" for i in range(len(signature.tensors))] + [f"i{i}" for i in range(len(signature.integers))]
        parameters = ", ".join(f"{kind} {name}" for kind, name in zip(self.types, names, strict=True))
        self.prototype = f'extern "C" void {_ENTRY}({parameters})'
        headers = f"#include <torch/csrc/inductor/cpp_prefix.h>\n{standalone_source(header)}"
        self.source = f"{headers}\n{self.prototype} {{\n  {call}\n}}\n"
        nothing = ir.NoneLayout(device=torch.device("cpu"))
        super().__init__(None, nothing, signature.tensors, constant_args=tuple(signature.integers))
        self.mutation_outputs = [ir.MutationOutput(nothing, buffer, self) for buffer in signature.written]
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def _define(self, wrapper: Any) -> str:
        name = wrapper.src_to_kernel[self.source] = f"cpp_detops_{self.function}_{wrapper.next_kernel_suffix()}"
        if V.graph.cpp_wrapper:
            declaration = self.prototype.replace(_ENTRY, name) + ";\n"
            wrapper.define_kernel(name, self.source.replace(_ENTRY, name), gpu=False, cpp_definition=declaration)
        else:
            source = self.source.replace(_ENTRY, "kernel")
            wrapper.define_kernel(name, f"async_compile.cpp_pybinding({self.types!r}, r'''\n{source}''')", gpu=False)
        return name

    def codegen(self, wrapper: Any) -> None:
        name = wrapper.src_to_kernel.get(self.source) or self._define(wrapper)
        args = [tensor.codegen_reference() for tensor in self.inputs]  # type: ignore[union-attr]
        args += [wrapper.codegen_sizevar(integer) for integer in self.constant_args]
        wrapper.generate_kernel_call(name, args, device=self.get_device(), triton=False, arg_types=self.types)


def call_cpp(header: str | Path, function: str, *args: Any) -> None:
    """Adds a call of ``detops::function(*args)`` to the graph.

    A tensor becomes a ``View``, a float a ``double``, any other number an ``int64_t``, a list a ``std::array``,
    a dtype a value of that type, and ``None`` an ``Absent``.
    """
    _CppCall(header, function, args)
