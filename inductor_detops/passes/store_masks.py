"""Returns a thresholded stack of masks as bytes that are viewed as booleans.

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
        if (
            VIEWS_BYTES_AS_BOOL
            and node.target in _THRESHOLDS
            and _is_a_stack_of_masks(node)
            and _is_only_returned(node)
        ):
            with module.graph.inserting_before(node):
                above = add_call(node, node.target, *node.args)
                as_bytes = add_call(node, CAST, add_call(node, CAST, above, torch.float32), torch.uint8)
                replace(add_call(node, aten.view.dtype, as_bytes, torch.bool), node)


def _is_a_stack_of_masks(node: Node) -> bool:
    """Their number depends on data. Other models' comparisons stay as they are."""
    values = value_of(node.args[0])
    is_plain = values.is_cpu and values.dtype == torch.float32 and values.dim() == value_of(node).dim() >= 3
    return is_plain and isinstance(values.shape[0], torch.SymInt) and not has_example_value(values.shape[0])


def _is_only_returned(node: Node) -> bool:
    return all(user.op == "output" or (user.target in _VIEWS and _is_only_returned(user)) for user in node.users)
