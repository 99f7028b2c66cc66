"""Starts the two longest builds of our kernels from Dynamo's graph, while AOTAutograd leaves the other cores idle.

A kernel's text depends on the dtypes and ranks of its arguments alone, so a likely call stands for all that follow.
A wrong guess costs one build in the background.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from .._compat.inductor import DTYPE_TO_CPP, V, config
from .._core.settings import Settings
from ..compile_time.early_builds import start_builds_in_turn
from ..convolution import lowering as convolution
from ..convolution.choice import has_kernel
from ..convolution.ops import MOST_PARTS
from ..kernels.cpu.signature import OfTensors, Out
from ..passes.nodes import has_value, op_calls, value_of

# A smaller graph is lowered before the first build would end.
_FEWEST_NODES = 200


def foresee_builds(module: GraphModule, settings: Settings) -> None:
    if len(module.graph.nodes) >= _FEWEST_NODES and not (config.cpp_wrapper or V.aot_compilation is True):
        calls = (*_convolution(module, settings), *_roi_align(module))
        signatures = [(header, OfTensors(function, args, DTYPE_TO_CPP)) for header, function, *args in calls]
        start_builds_in_turn([(each.types, each.source_for_python(header)) for header, each in signatures])


def _any(rank: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty([0] * rank, dtype=dtype, device="meta")


def _convolution(module: GraphModule, settings: Settings) -> Iterator[tuple[Any, ...]]:
    layers = [node for node in module.graph.find_nodes(op="call_function", target=torch.conv2d) if has_value(node)]
    if layers and len(layers[-1].args) > 1 and has_kernel(result := value_of(layers[-1]), settings):
        maps, weight, pair = _any(4, result.dtype), _any(4, value_of(layers[-1].args[1]).dtype), [1, 1]
        operands = result.dtype, [maps] * MOST_PARTS, [0] * MOST_PARTS, weight, False, pair, pair, pair
        epilogue = [_any(1)] * 5, 0.0, 0, [0.0, 0.0], maps, 0, False
        yield convolution.HEADER, "convolution", *operands, *epilogue, Out(maps)


def _roi_align(module: GraphModule) -> Iterator[tuple[Any, ...]]:
    for call in op_calls(module):
        if call.op.short_name == "multiscale_roi_align" and call.device.type == "cpu":
            maps = [_any(4, value_of(each).dtype) for each in call.tensors("features")]
            yield "roi_align.h", "roi_align", maps, _any(2), _any(1, torch.int64), [0.0] * len(maps), 0, 0, Out(maps[0])
            return
