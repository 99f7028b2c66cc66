"""Under ``DistributedDataParallel``, a graph that is cut between a float's ``item()`` and its use fails to compile.

Dynamo cuts at the gradient buckets, so that they are exchanged during the backward pass. The fix leaves out those cuts
that such a number would cross, and keeps the rest.
"""

from typing import Any

import torch
from torch._dynamo.backends import distributed

from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(distributed, "bucket_has_external_output", _may_cut_before)


def _may_cut_before(stock: Any, bucket: Any) -> bool:
    first = bucket.nodes[-1]  # Buckets are filled from the end of the graph.
    floats = (node for node in first.graph.nodes if isinstance(node.meta.get("example_value"), torch.SymFloat))
    return stock(bucket) and not any(node < first <= user for node in floats for user in node.users)
