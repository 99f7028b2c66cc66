"""Returns boolean masks, from a threshold or from bytes, as bytes that are viewed as booleans.

ATen's vector store of booleans converts lane by lane, and takes several times as long as the rest of a mask's pasting.
Its conversion of floats to bytes is vectorised.
"""

import torch
from torch.fx import GraphModule, Node

from .._compat.inductor import VIEWS_BYTES_AS_BOOL
from .._compat.shapes import has_example_value
from .._core.settings import Settings
from .nodes import CAST, add_call, replace, value_of

aten = torch.ops.aten
_THRESHOLDS = (aten.ge.Scalar, aten.gt.Scalar, aten.ge.Tensor, aten.gt.Tensor)
_VIEWS = (aten.unsqueeze.default, aten.slice.Tensor, aten.reshape.default)


def store_masks(module: GraphModule, settings: Settings) -> None:
    for node in list(module.graph.nodes):
        if VIEWS_BYTES_AS_BOOL and _makes_masks(node) and _is_only_returned(node):
            with module.graph.inserting_before(node):
                if node.target is CAST:
                    as_bytes = add_call(node, aten.clamp_max.default, node.args[0], 1)
                else:
                    above = add_call(node, node.target, *node.args)
                    as_bytes = add_call(node, CAST, add_call(node, CAST, above, torch.float32), torch.uint8)
                replace(add_call(node, aten.view.dtype, as_bytes, torch.bool), node)


def _makes_masks(node: Node) -> bool:
    """A stack of them whose number depends on data. Other models' booleans stay as they are."""
    if node.target not in (*_THRESHOLDS, CAST):
        return False
    values, masks = value_of(node.args[0]), value_of(node)
    dtypes = torch.uint8 if node.target is CAST else torch.float32, torch.bool
    is_plain = values.is_cpu and (values.dtype, masks.dtype) == dtypes and values.dim() == masks.dim() >= 3
    return is_plain and isinstance(values.shape[0], torch.SymInt) and not has_example_value(values.shape[0])


def _is_only_returned(node: Node) -> bool:
    return all(user.op == "output" or (user.target in _VIEWS and _is_only_returned(user)) for user in node.users)
