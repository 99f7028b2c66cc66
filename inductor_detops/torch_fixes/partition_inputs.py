"""A CUDA graph's partition gets ``None`` for an argument if it uses a size that was read from a tensor.

The read has a buffer for the scheduler's sake, which holds nothing. Inductor leaves such buffers out of a partition's
results but not out of its inputs, and ``cudagraph_trees`` refuses the ``None`` when it records.
"""

import dataclasses
from typing import Any

from torch._inductor import ir
from torch._inductor.scheduler import Scheduler

from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(Scheduler, "get_graph_partition_signature", _signatures)


def _signatures(stock: Any, scheduler: Any, *args: Any, **kwargs: Any) -> list[Any]:
    return [each if each.skip_cudagraph else _without_nothing(each) for each in stock(scheduler, *args, **kwargs)]


def _without_nothing(signature: Any) -> Any:
    inputs = {
        name: node
        for name, node in signature.input_nodes.items()
        if not isinstance(getattr(node, "layout", None), ir.NoneLayout)
    }
    freed = {name: signature.input_deallocation[name] for name in inputs}
    return dataclasses.replace(signature, input_nodes=inputs, input_deallocation=freed)
