"""The private names that ``explain`` and the command need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import counters
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_map

# The code through which Python calls any operator; its locals are `self`, `args` and `kwargs`.
OP_CALLS = (OpOverload.__call__.__code__, OpOverloadPacket.__call__.__code__)


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What ``torch.compile`` does by default, but past the graph caches: a hit would run no lowering to report on."""
    from torch._inductor.compile_fx import compile_fx

    compiled: Any = compile_fx(graph, inputs, config_patches={"fx_graph_cache": False, "fx_graph_remote_cache": False})
    return compiled


def graphs_compiled() -> int:
    """How many graphs Dynamo has compiled in this process."""
    return counters["stats"]["unique_graphs"]


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling ``function`` or anything that it calls, at no cost for each call."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The function or module that ``torch.compile`` was given, if ``fn`` came from it."""
    while isinstance(fn, eval_frame.OptimizedModule):
        fn = fn._orig_mod
    return eval_frame.innermost_fn(fn)


def copy_containers(tree: Any) -> Any:
    """New lists, tuples and dicts around the same leaves."""
    return tree_map(lambda leaf: leaf, tree)
