"""An IR node that calls a function template from ``kernels/cpu``, under the Python and the C++ wrapper alike."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy
import torch

from .._compat.inductor import DTYPE_TO_CPP, V, ir
from ..compile_time.early_builds import start_build
from ..kernels.cpu.signature import Out, Signature
from .buffers import realized

__all__ = ["Out", "call_cpp"]

_ENTRY = "DETOPS_ENTRY_POINT"


class _OfNodes(Signature):
    def in_memory(self, value: Any) -> tuple[Any, Sequence[Any], Sequence[Any]] | None:
        if not isinstance(value, ir.IRNode):
            return None
        tensor = ir.ExternKernel.unwrap_storage_for_input(realized(value))
        return tensor, tensor.get_size(), tensor.get_stride()


class _CppCall(ir.ExternKernel):
    def __init__(self, header: str | Path, function: str, args: tuple[Any, ...]) -> None:
        signature = _OfNodes(function, args, DTYPE_TO_CPP)
        self.function, self.types, self.prototype = function, signature.types, signature.prototype(_ENTRY)
        self.source = signature.source(header, _ENTRY) if V.graph.cpp_wrapper else signature.source_for_python(header)
        nothing = ir.NoneLayout(device=torch.device("cpu"))
        super().__init__(None, nothing, signature.tensors, constant_args=tuple(map(sympy.sympify, signature.integers)))
        self.mutation_outputs = [ir.MutationOutput(nothing, buffer, self) for buffer in signature.written]
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        started = vars(V.graph).setdefault("detops_builds", set())
        if not V.graph.cpp_wrapper and self.source not in started:
            started.add(self.source)
            start_build(self.types, self.source)

    def should_allocate(self) -> bool:
        return False

    def _define(self, wrapper: Any) -> str:
        name = wrapper.src_to_kernel[self.source] = f"cpp_detops_{self.function}_{wrapper.next_kernel_suffix()}"
        if V.graph.cpp_wrapper:
            declaration = self.prototype.replace(_ENTRY, name) + ";\n"
            wrapper.define_kernel(name, self.source.replace(_ENTRY, name), gpu=False, cpp_definition=declaration)
        else:
            binding = f"async_compile.cpp_pybinding({self.types!r}, r'''{self.source}''')"
            wrapper.define_kernel(name, binding, gpu=False)
        return name

    def codegen(self, wrapper: Any) -> None:
        name = wrapper.src_to_kernel.get(self.source) or self._define(wrapper)
        args = [tensor.codegen_reference() for tensor in self.inputs]  # type: ignore[union-attr]
        args += [wrapper.codegen_sizevar(integer) for integer in self.constant_args]
        wrapper.generate_kernel_call(name, args, device=self.get_device(), triton=False, arg_types=self.types)


def call_cpp(header: str | Path, function: str, *args: Any) -> None:
    """Adds a call of ``detops::function(*args)`` to the graph. ``Signature`` says what each argument becomes."""
    _CppCall(header, function, args)
