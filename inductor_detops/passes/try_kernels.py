"""Asks about each op that is left for the lowerings, so that its trial shares the process of the graph's others."""

from torch.fx import GraphModule

from .._core.settings import Settings
from ..lowerings import choose
from .nodes import op_calls


def try_kernels(module: GraphModule, settings: Settings) -> None:
    for call in op_calls(module):
        choose(call.op, call.device, settings)
