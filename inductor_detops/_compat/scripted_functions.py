"""Keeps a scripted function's detection ops in compiled graphs when the function holds a graph break.

Dynamo traces a ``torch.jit.script`` function through its Python source. At a break inside it, it calls the scripted
object instead, so the whole function runs in the TorchScript interpreter, where nothing is compiled. Calling the Python
source there lets Dynamo compile the parts around the break, as it does for any other function.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import NullVariable

from ..registry import Registry

_SOURCE = "_torchdynamo_inline"


def install(registry: Registry) -> None:
    registry.set_attr(OutputGraph, "compile_subgraph", _calling_the_source(OutputGraph.compile_subgraph))


def _calling_the_source(compile_subgraph: Callable[..., Any]) -> Callable[..., Any]:
    def at_break(output: OutputGraph, tx: Any, *args: Any, **kwargs: Any) -> Any:
        operands = kwargs.get("stack_pops", 0)
        if operands and tx.current_instruction.opname.startswith("CALL"):
            # Some Pythons keep a NULL below the callee.
            place = -operands + (type(tx.stack[-operands]) is NullVariable)
            tx.stack[place] = _python_source(tx, tx.stack[place])
        return compile_subgraph(output, tx, *args, **kwargs)

    return at_break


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
