"""Gives torchvision's ``box_iou_rotated`` to our kernel. Its result is fp32 whatever the boxes are."""

import torch
from torch.fx import GraphModule

from .._compat.dispatcher import as_overload, bind_arguments
from .._compat.inductor import custom_lowering
from .._core.settings import Settings
from ..lowerings import choose
from ..ops.definition import DEFINITIONS
from .nodes import CAST, add_call, replace, value_of


def own_rotated_iou(module: GraphModule, settings: Settings) -> None:
    for node in list(module.graph.nodes):
        op = as_overload(node.target)
        if not op or op.name() != "torchvision::box_iou_rotated" or custom_lowering(op):
            continue
        first, second = bind_arguments(op, node.args, node.kwargs).values()
        is_wide = value_of(first).dtype == value_of(second).dtype in (torch.float32, torch.float64)
        if is_wide and choose(DEFINITIONS["detops::rotated_iou"], value_of(node).device, settings).is_ours:
            with module.graph.inserting_before(node):
                iou = add_call(node, torch.ops.detops.rotated_iou.default, first, second, False)
                replace(add_call(node, CAST, iou, torch.float32), node)
