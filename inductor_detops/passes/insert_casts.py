"""Autocast as a graph pass: writes the precision policy into the graph as casts.

Afterwards each op sees one dtype, fp32 or fp64, which any kernel of it on any device supports, and each result is cast
back to the dtype that the rest of the graph was traced with.
"""

import torch
from torch.fx import GraphModule, Node

from .._core.precision import compute_dtype
from .._core.settings import Settings
from .nodes import OpCall, add_call, op_calls, override_for, value_of


def insert_casts(module: GraphModule, settings: Settings) -> None:
    for call in op_calls(module):
        policy = call.op.policy
        values = {argument: value_of(call.tensors(argument)[0]) for argument in policy.floating}
        wide = compute_dtype(*values.values())
        override = override_for(call, settings.feature_dtypes)
        for argument, value in values.items():
            wanted = override if override and argument in policy.features else wide
            if value.dtype != wanted and value.is_floating_point():
                _cast_around(call, argument, value.dtype, wanted)


def _cast(call: OpCall, node: Node, dtype: torch.dtype) -> Node:
    return add_call(call.node, torch.ops.aten.to.dtype, node, dtype)


def _cast_around(call: OpCall, argument: str, given: torch.dtype, wanted: torch.dtype) -> None:
    graph = call.node.graph
    with graph.inserting_before(call.node):
        call.set_argument(argument, [_cast(call, node, wanted) for node in call.tensors(argument)])
    call.retype_results(argument, wanted)
    for result in call.results_typed_by(argument):
        users = list(result.users)
        with graph.inserting_after(result):
            restored = _cast(call, result, given)
        for user in users:
            user.replace_input_with(result, restored)
    call.log_cast("inserted", argument, given, wanted)
