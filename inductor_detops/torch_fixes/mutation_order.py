"""A fused CPU kernel can read a buffer before the op that fills it in place has run, and give wrong numbers.

To fuse two loops of different shapes, Inductor works out one's reads again, and forgets which of them wait for a
mutation. Each of our kernels writes its result that way.
"""

from typing import Any

from torch._inductor.dependencies import StarDep, WeakDep
from torch._inductor.scheduler import SchedulerNode

from .fix import Registry, fix


@fix(until="2.13")
def apply(registry: Registry) -> None:
    registry.wrap(SchedulerNode, "recompute_size_and_body", _keeping_the_order)


def _keeping_the_order(stock: Any, node: Any, *args: Any, **kwargs: Any) -> None:
    waits = [read for read in node.read_writes.reads if isinstance(read, StarDep | WeakDep)]
    stock(node, *args, **kwargs)
    node.set_read_writes(node.read_writes.rename(node.mutation_renames))
    for wait in waits:
        node.add_fake_dep(wait)
