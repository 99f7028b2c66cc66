"""Where a GPU does not run our kernel of an op, writes in the form of it that never waits for the host."""

from torch.fx import GraphModule

from .._compat.inductor import replace_by_tracing
from .._core.settings import Settings
from ..lowerings import choose
from ..ops.selection import GPU_TYPES
from .nodes import op_calls


def expand_on_gpu(module: GraphModule, settings: Settings) -> None:
    for call in op_calls(module):
        if call.op.on_gpu and call.device.type in GPU_TYPES and not choose(call.op, call.device, settings).is_ours:
            call.node.args, call.node.kwargs = tuple(call.arguments.values()), {}
            replace_by_tracing(call.node, call.op.on_gpu)
