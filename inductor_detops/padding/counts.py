"""The sizes that stay on the device: what each is at most, its value there, and what is sure to hold of it."""

import functools
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from .._compat.shapes import FloorDiv, Max, Min, ShapeEnv, holds_statically
from .builder import Builder, NotPadded, aten, fold

_ON_TENSORS = {
    sympy.Add: aten.add.Tensor,
    sympy.Mul: aten.mul.Tensor,
    Min: aten.minimum.default,
    Max: aten.maximum.default,
}


class Count(NamedTuple):
    tensor: Node  # int64, with no dimensions.
    among: sympy.Expr  # The rows that it chose from.
    cap: int | None = None  # The model reads no more rows than these.


class Counts:
    def __init__(self, build: Builder, shape_env: ShapeEnv, device: torch.device) -> None:
        self.build, self.shape_env, self.device = build, shape_env, device
        self.symbols: dict[sympy.Symbol, Count] = {}
        self.aliases: dict[sympy.Symbol, sympy.Expr] = {}  # Symbols that are known in terms of those.
        self._tensors: dict[sympy.Expr, Node] = {}

    def within(self, size: sympy.Expr) -> list[sympy.Symbol]:
        return sorted((s for s in size.free_symbols if s in self.symbols or s in self.aliases), key=str)

    def bound(self, size: sympy.Expr) -> sympy.Expr:
        """How many rows a twin has for this size."""
        size = size.xreplace(self.aliases)
        if not self._grows(size):
            raise NotPadded(f"the size {size} can shrink as a count grows")
        return sympy.sympify(
            size.xreplace({symbol: self.room(*self.symbols[symbol][1:]) for symbol in self.within(size)})
        )

    def room(self, among: sympy.Expr, cap: int | None) -> sympy.Expr:
        """A cap is preferred to a bound that varies with the image, since the shapes behind it are then fixed."""
        most = self.bound(among)
        return most if cap is None or (most.is_Integer and most <= cap) else sympy.Integer(cap)

    def _grows(self, size: sympy.Expr) -> bool:
        if size.is_Symbol or not self.within(size):
            return True
        if size.func is FloorDiv and self.within(size.args[1]):
            return False
        if size.func in (sympy.Mul, FloorDiv) and not all(self.at_most(0, factor) for factor in size.args):
            return False
        return size.func in (*_ON_TENSORS, FloorDiv) and all(map(self._grows, size.args))

    def is_capped(self, size: sympy.Expr) -> bool:
        """Whether the model itself limits it, and so expects that it may reach its bound."""
        size = size.xreplace(self.aliases)
        if size in self.symbols:
            _, among, cap = self.symbols[size]
            return cap is not None or (bool(self.within(among)) and self.is_capped(among))
        return (any if size.func is Min else all)(map(self.is_capped, size.args))

    def tensor(self, size: sympy.Expr) -> Node:
        size = size.xreplace(self.aliases)
        if size in self.symbols:
            return self.symbols[size].tensor
        if size not in self._tensors:
            if not self.within(size):
                self._tensors[size] = self.build.scalar(size, torch.int64, self.device)
            elif size.func is FloorDiv:
                divide = functools.partial(self.build, aten.div.Tensor_mode, rounding_mode="floor")
                self._tensors[size] = divide(*map(self.tensor, size.args))
            else:
                self._tensors[size] = fold(_ON_TENSORS, size, self.tensor, self.build)
        return self._tensors[size]

    def at_most(self, small: sympy.Expr | int, large: sympy.Expr | int) -> bool:
        """Whether that is so whatever the data. PyTorch cannot be asked: it takes every assertion for a fact."""
        small, large = (sympy.sympify(sympy.sympify(size).xreplace(self.aliases)) for size in (small, large))
        if not self.within(large - small) and holds_statically(self.shape_env, sympy.Le(0, large - small)):
            return True
        if small.func in (Min, Max):
            if (any if small.func is Min else all)(self.at_most(each, large) for each in small.args):
                return True
        elif small in self.symbols and self.at_most(self.symbols[small].among, large):
            return True
        if large.func is Min:
            return all(self.at_most(small, each) for each in large.args)
        if not (self._grows(small) and self._grows(large)):
            return False
        least = large.xreplace(dict.fromkeys(self.within(large), sympy.S.Zero))
        return holds_statically(self.shape_env, sympy.Le(self.bound(small), least))
