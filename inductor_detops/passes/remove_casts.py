"""Removes the casts that our kernels make needless.

They read half-precision features directly, accumulate in fp32 and round each result once. So widening the features in
front of one and narrowing its results behind it changes no value, and only costs two trips through memory.
"""

import torch
from torch.fx import GraphModule, Node

from .._core.precision import HALF
from .._core.settings import Settings
from ..lowerings import choose
from .nodes import CAST, OpCall, op_calls, override_for, value_of


def remove_casts(module: GraphModule, settings: Settings) -> None:
    for call in op_calls(module):
        is_open = call.op.policy.features and not override_for(call, settings.feature_dtypes)
        if is_open and choose(call.op, call.device, settings).is_ours:
            for argument in call.op.policy.features:
                _remove_around(call, argument)


def _is_cast(node: Node, source: torch.dtype, target: torch.dtype) -> bool:
    return node.target is CAST and value_of(node.args[0]).dtype == source and value_of(node).dtype == target


def _remove_around(call: OpCall, argument: str) -> None:
    widened, results = call.tensors(argument), call.results_typed_by(argument)
    narrowed = [(result, user) for result in results for user in result.users]
    for half in HALF:
        if all(_is_cast(node, half, torch.float32) for node in widened) and all(
            _is_cast(user, torch.float32, half) for _, user in narrowed
        ):
            call.set_argument(argument, [node.all_input_nodes[0] for node in widened])
            call.retype_results(argument, half)
            for result, cast in narrowed:
                cast.replace_all_uses_with(result)
            for cast in dict.fromkeys([*widened, *(cast for _, cast in narrowed)]):
                if not cast.users:
                    cast.graph.erase_node(cast)
            call.log_cast("removed", argument, half, torch.float32)
            return
