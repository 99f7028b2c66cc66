"""A graph break inside a scripted function hands all of it, NMS included, to TorchScript, where nothing is compiled.

Dynamo traces a ``torch.jit.script`` function through its Python source, and at a break calls the scripted object.
Calling the Python source there lets it compile the parts around the break, as it does for any other function.
"""

from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import NullVariable

from .fix import Registry, fix

_SOURCE = "_torchdynamo_inline"


@fix(probe=lambda: hasattr(torch.jit, "script"))
def apply(registry: Registry) -> None:
    registry.wrap(OutputGraph, "compile_subgraph", _calling_the_source)


def _calling_the_source(stock: Any, output: OutputGraph, tx: Any, *args: Any, **kwargs: Any) -> Any:
    operands = kwargs.get("stack_pops", 0)
    if operands and tx.current_instruction.opname.startswith("CALL"):
        # Some Pythons keep a NULL below the callee.
        place = -operands + (type(tx.stack[-operands]) is NullVariable)
        tx.stack[place] = _python_source(tx, tx.stack[place])
    return stock(output, tx, *args, **kwargs)


def _python_source(tx: Any, callee: Any) -> Any:
    """Any callee but a scripted function with an op of torchvision's stays as it is."""
    # Wrapping an unused callee can be the very thing that Dynamo does not support, so it is only looked at.
    unused = type(callee) is LazyVariableTracker and not callee.is_realized()
    scripted = callee.peek_value() if unused else vars(callee.unwrap()).get("wrapper_obj")
    if not isinstance(scripted, torch.jit.ScriptFunction) or not hasattr(scripted, _SOURCE):
        return callee
    if "torchvision::" not in str(scripted.inlined_graph) or not (origin := callee.realize().source):
        return callee
    return VariableTracker.build(tx, getattr(scripted, _SOURCE), AttrSource(origin, _SOURCE))
