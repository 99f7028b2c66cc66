"""The pass that keeps a detector's counts on its GPU, so that the host waits only for the last."""

import logging

from torch.fx import GraphModule, Node

from .._compat.inductor import is_training_graph, returns_to_a_subgraph_caller
from .._core.settings import Settings
from ..lowerings import choose
from ..ops.definition import DEFINITIONS
from ..ops.selection import GPU_TYPES
from ..passes.nodes import value_of
from ..passes.pin_strides import pin_strides
from ..speculation.attempt import current_guesses
from .detection import SUPPRESSIONS
from .rewriting import Rewriter, is_source

log = logging.getLogger(__package__)

PADDED_ON = GPU_TYPES


def pad_on_gpu(module: GraphModule, settings: Settings) -> None:
    sources = [node for node in module.graph.nodes if is_source(node) and value_of(node).device.type in PADDED_ON]
    suppression = next((node for node in sources if node.target in SUPPRESSIONS), None)
    # A single count is waited for once as it is. A backward graph needs every count, and so does a guess.
    if not (settings.pad_on_gpu and suppression) or len(sources) < 2 or is_training_graph() or current_guesses():
        return
    device = value_of(suppression).device
    is_outermost = not returns_to_a_subgraph_caller(module.graph.output_node())
    if is_outermost and choose(DEFINITIONS["detops::masked_nms"], device, settings).is_ours:
        pin_strides(module)
        Rewriter(module, device, _say_why, for_inductor=True).run()


def _say_why(node: Node, reason: str) -> None:
    log.info("The host waits for a count in front of %s: %s.", node.target, reason)
