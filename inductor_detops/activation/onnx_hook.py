"""The ONNX form of the ops that have no standard operator."""

from typing import Any

from .._compat.dispatcher import find_op
from .._compat.onnx import exporters_decompositions
from .._core.registry import Registry
from ..ops.definition import DEFINITIONS


def onnx_decompositions(registry: Registry) -> None:
    """`torch.onnx.export` decomposes those of our ops that ONNX has no operator for. A user's translation stays."""
    registry.wrap(*exporters_decompositions(), _with_ours)


def _with_ours(stock: Any, translated: set[Any]) -> dict[Any, Any]:
    ours = {find_op(op.name): op for op in DEFINITIONS.values() if op.onnx_decomposes}
    return stock(translated) | {op: each.load("decomposition") for op, each in ours.items() if op not in translated}
