"""``boxes[scores.argmax()]`` fails to compile once data-dependent numbers are captured.

The index is read inside the subscript, so no node of the graph defines that number.
"""

import operator
from typing import Any

import torch
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, TensorVariable, TupleVariable, functions

from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    # The cache holds bound methods, which would outlive the change in either direction.
    BuiltinVariable.call_function_handler_cache.clear()
    registry.on_undo(BuiltinVariable.call_function_handler_cache.clear)
    registry.wrap(BuiltinVariable, "_handle_insert_op_in_graph", _selecting_first)


def _selecting_first(stock: Any, builtin: BuiltinVariable, tx: Any, args: Any, kwargs: Any) -> Any:
    if builtin.fn is operator.getitem and len(args) == 2 and type(args[0].realize()) is TensorVariable:
        args = _select_scalars(tx, args[0].realize(), args[1].realize())
    return stock(builtin, tx, args, kwargs)


def _select_scalars(tx: Any, tensor: Any, index: Any) -> list[Any]:
    """Turns each 0-d integer index into ``select(dim, index.item())``, as eager does. Returns what is left to index."""
    parts = [part.realize() for part in index.items] if type(index) is TupleVariable else [index]
    if not any(map(_is_scalar, parts)):
        return [tensor, index]
    rest: list[Any] = []
    for position, part in enumerate(parts):
        if not _is_scalar(part):
            rest.append(part)
            continue
        after_ellipsis = any(isinstance(other, ConstantVariable) and other.value is ... for other in rest)
        dim = -sum(map(_dimensions, parts[position:])) if after_ellipsis else sum(map(_dimensions, rest))
        select = functions.UserFunctionVariable(_select)  # type: ignore[arg-type]
        tensor = select.call_function(tx, [tensor, ConstantVariable.create(dim), part], {})
    return [tensor, TupleVariable(rest)]


def _select(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    position: Any = index.item()
    # Inductor does not check an unbacked position against the size.
    torch._check(position < tensor.shape[dim])
    torch._check(position >= -tensor.shape[dim])
    return tensor.select(dim, position)


def _is_scalar(index: Any) -> bool:
    if type(index) is not TensorVariable or index.ndim != 0 or index.dtype not in (torch.int32, torch.int64):
        return False
    # Under vmap a 0-d tensor stands for a batch of them.
    batched = torch._C._functorch.is_functorch_wrapped_tensor(index.proxy.node.meta["example_value"])
    return torch._dynamo.config.capture_scalar_outputs and not batched


def _dimensions(index: Any) -> int:
    """How many of a tensor's dimensions one part of a subscript stands for."""
    if isinstance(index, TensorVariable):
        return index.ndim if index.dtype in (torch.bool, torch.uint8) else 1
    return 0 if isinstance(index, ConstantVariable) and (index.value is None or isinstance(index.value, bool)) else 1
