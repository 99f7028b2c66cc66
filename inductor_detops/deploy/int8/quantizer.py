"""Tells torchao which tensors become bytes: what a layer reads and adds, and what only carries features to a layer.

torchao's X86InductorQuantizer has the same number formats, but does not serve. It raises on a head that is called for
each level, quantises the products and concatenations of box decoding, and changes Inductor's config when imported.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import HistogramObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from ..._compat.pytree import tree_leaves
from ...passes.nodes import only_user, same_shape, value_of
from .fusing import CLAMPS, MOVES, POOLS
from .graphs import readers

_FEATURES = QuantizationSpec(torch.uint8, HistogramObserver, 0, 255, torch.per_tensor_affine)
_WEIGHTS = QuantizationSpec(torch.int8, PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, ch_axis=0)


def _annotate(node: Node, inputs: dict[Any, Any], output: Any = None) -> None:
    node.meta["quantization_annotation"] = QuantizationAnnotation(inputs, output, _annotated=True)


def _is_read_as_bytes(node: Node) -> bool:
    annotations = [user.meta.get("quantization_annotation") for user in readers(node)]
    return bool(annotations) and all(each and node in each.input_qspec_map for each in annotations)


class DetectorQuantizer(Quantizer):
    def __init__(self, layers: list[Node]) -> None:
        super().__init__()
        self.layers = set(layers)

    def annotate(self, model: GraphModule) -> GraphModule:
        features: set[Node] = set()  # What layers have made. Nothing else is added or moved as bytes, so no geometry.
        for node in model.graph.nodes:
            if node in self.layers:
                _annotate(node, {node.args[0]: _FEATURES, node.args[1]: _WEIGHTS})
            elif residual := self._residual(node, features):
                _annotate(node, {residual: _FEATURES})
            elif node.target not in (*CLAMPS, *MOVES, *POOLS) or not features.issuperset(tree_leaves(node.args[0])):
                continue
            features.add(node)

        for node in reversed(model.graph.nodes):
            if node in features and node.target in MOVES and _is_read_as_bytes(node):
                _annotate(node, {node.args[0]: _FEATURES}, SharedQuantizationSpec((node.args[0], node)))
            elif node in features and node.target in POOLS and _is_read_as_bytes(node):
                _annotate(node, dict.fromkeys(tree_leaves(node.args[0]), _FEATURES))
        return model

    def _residual(self, node: Any, features: set[Node]) -> Any:
        if node.target is not torch.ops.aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
            return None
        for layer, other in (node.args, node.args[::-1]):
            fits = layer in self.layers and other in features and only_user(layer, node.target)
            if fits and same_shape(value_of(layer).shape, value_of(other).shape):
                return other
        return None

    def validate(self, model: GraphModule) -> None:
        pass
