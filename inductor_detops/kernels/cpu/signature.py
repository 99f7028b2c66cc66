"""The C entry point of one call of a function template, for Inductor's wrappers and for eager alike.

Sizes, strides and options are all passed at run time, so a kernel is built once for each combination of dtypes.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import standalone_source


@dataclass(frozen=True)
class Out:
    """Marks a buffer that the kernel writes."""

    buffer: Any


class Signature(ABC):
    """Flattens arguments into the pointers and int64s that Inductor's bindings can pass, and back again in C++.

    A tensor becomes a ``View``, a float a ``double``, any other number an ``int64_t``, a list a ``std::array``,
    a dtype a value of that type, and ``None`` an ``Absent``.
    """

    def __init__(self, function: str, args: Sequence[Any], cpp_types: Mapping[torch.dtype, str]) -> None:
        self._cpp_types = cpp_types
        self.tensors: list[Any] = []
        self.written: list[Any] = []
        self.integers: list[Any] = []
        self.types: list[str] = []
        self.call = f"detops::{function}(\n      " + ",\n      ".join(map(self._add, args)) + ");"
        self.types += ["const int64_t"] * len(self.integers)

    @abstractmethod
    def in_memory(self, value: Any) -> tuple[Any, Sequence[Any], Sequence[Any]] | None:
        """What to pass for a tensor, its sizes and its strides. None for a number."""

    def prototype(self, name: str) -> str:
        names = [f"t{i}" for i in range(len(self.tensors))] + [f"i{i}" for i in range(len(self.integers))]
        return f'extern "C" void {name}({", ".join(map(" ".join, zip(self.types, names, strict=True)))})'

    def source(self, header: str | Path, name: str) -> str:
        headers = f"#include <torch/csrc/inductor/cpp_prefix.h>\n{standalone_source(header)}"
        return f"{headers}\n{self.prototype(name)} {{\n  {self.call}\n}}\n"

    def source_for_python(self, header: str | Path) -> str:
        """As Inductor's Python wrapper spells a kernel. Whoever builds this text shares one entry of the cache."""
        return "\n" + self.source(header, "kernel")

    def _add(self, value: Any) -> str:
        """Returns the C++ expression that rebuilds ``value``."""
        if value is None:
            return "detops::Absent{}"
        if isinstance(value, torch.dtype):
            return f"{self._cpp_types[value]}{{}}"
        if isinstance(value, list | tuple):
            return f"std::array{{{', '.join(map(self._add, value))}}}"
        if isinstance(value, float):
            # There is no binding for a double. Adding zero turns -0.0, whose bits are no C++ literal, into 0.0.
            return f"detops::bit_cast<double>({self._add(*struct.unpack('q', struct.pack('d', value + 0.0)))})"
        if found := self.in_memory(value.buffer if isinstance(value, Out) else value):
            return self._add_tensor(*found, written=isinstance(value, Out))
        self.integers.append(int(value) if isinstance(value, bool) else value)
        return f"i{len(self.integers) - 1}"

    def _add_tensor(self, tensor: Any, *layout: Sequence[Any], written: bool) -> str:
        element = ("" if written else "const ") + self._cpp_types[tensor.dtype]
        self.tensors.append(tensor)
        self.types.append(f"{element}*")
        if written:
            self.written.append(tensor)
        sizes, strides = (", ".join(map(self._add, values)) for values in layout)
        return f"detops::View<{element}, {len(layout[0])}>{{t{len(self.tensors) - 1}, {{{sizes}}}, {{{strides}}}}}"


class OfTensors(Signature):
    def in_memory(self, value: Any) -> tuple[Any, Sequence[int], Sequence[int]] | None:
        return (value, value.shape, value.stride()) if isinstance(value, torch.Tensor) else None
