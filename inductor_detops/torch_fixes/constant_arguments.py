"""A function marked ``assume_constant_result`` cannot take a module.

Dynamo converts each argument to a Python constant, and a module ends in an internal error. The fix hands over the
module itself, under a guard on its identity, as later versions do.
"""

import functools
import inspect
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import UnspecializedNNModuleVariable, functions

from .fix import Registry, fix


@fix(probe=lambda: "UserDefinedObjectVariable" not in inspect.getsource(functions.invoke_and_store_as_constant))
def apply(registry: Registry) -> None:
    registry.wrap(functions, "invoke_and_store_as_constant", _invoke)


def _invoke(stock: Any, tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Only a first argument is looked at, since that can be bound beforehand."""
    if args and isinstance(module := args[0].realize(), UnspecializedNNModuleVariable) and module.source:
        install_guard(module.make_guard(GuardBuilder.ID_MATCH))
        function, args = functools.partial(function, module.value), args[1:]
    return stock(tx, function, name, args, kwargs)
