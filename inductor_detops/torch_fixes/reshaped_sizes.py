"""A reshape can make Inductor take an unbacked size for 1, with no check, so that the result is silently wrong.

It pairs the old sizes with the new ones by a guess, and then declares whatever is left over to be 1. Here a pairing
that does not follow from what is known fails instead, and Inductor has a general way for that case.
"""

import functools
import inspect
from typing import Any
from unittest import mock

import sympy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from .._compat.inductor import V, ir
from .fix import Registry, fix

_NAME = "_dynamic_reshape_indexer"


def _guesses_unchecked() -> bool:
    """An older torch does not pair unbacked sizes at all, and a newer one checks."""
    code = inspect.unwrap(getattr(ir.View, _NAME)).__code__
    inner = {part.co_name for part in code.co_consts if inspect.iscode(part)}
    return "compare_sizes" in inner and "check_equals_or_raise" not in inner


@fix(probe=_guesses_unchecked)
def apply(registry: Registry) -> None:
    registry.on_undo(functools.partial(setattr, ir.View, _NAME, vars(ir.View)[_NAME]))  # It is a static method.
    registry.wrap(ir.View, _NAME, _without_assumptions)


def _without_assumptions(stock: Any, *args: Any) -> Any:
    sizes, declare = V.graph.sizevars, V.graph.sizevars.check_equals

    def check(left: Any, right: Any) -> Any:
        if free_unbacked_symbols([left, right]) and not sizes.statically_known_equals(left, right):
            raise GuardOnDataDependentSymNode(sympy.Eq(left, right))
        return declare(left, right)

    with mock.patch.object(sizes, "check_equals", check):
        return stock(*args)
