"""``torch.as_tensor`` of a list of sizes fixes each of them, so every size of image is compiled anew.

``torch.tensor`` does the same with a list, and keeps them symbolic.
"""

from typing import Any

import torch
from torch._dynamo.variables import SymNodeVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.lists import BaseListVariable

from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(TorchInGraphFunctionVariable, "call_function", _through_tensor)


def _holds_a_symbol(variable: Any) -> bool:
    if isinstance(variable, BaseListVariable):
        return any(map(_holds_a_symbol, variable.items))
    return isinstance(variable, SymNodeVariable)


def _through_tensor(stock: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value is torch.as_tensor and len(args) == 1 and _holds_a_symbol(args[0]):
        function = TorchInGraphFunctionVariable(torch.tensor)
    return stock(function, tx, args, kwargs)
