"""Lets an NMS stop at ``k`` survivors if the graph reads no more than ``keep[:k]``.

The op's size then stands for the smaller count, so nothing may read the count but through ``min(count, k)``.
"""

import operator

import torch
from torch.fx import GraphModule, Node

from ..lowerings.nms import MOST_READ
from ..settings import Settings
from .nodes import op_calls

aten = torch.ops.aten


def exit_early(module: GraphModule, settings: Settings) -> None:
    for call in op_calls(module):
        if call.name in ("torchvision::nms", "detops::batched_nms"):
            call.node.meta[MOST_READ] = _most([_rows_read(user) for user in call.node.users])


def _most(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return max(known, default=0) if len(known) == len(counts) else None


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**31 else None


def _rows_read(user: Node) -> int | None:
    """How many leading rows decide this reader's result. None if it may be all."""
    if user.target is aten.slice.Tensor and len(user.args) >= 4:
        return _most([_count(user.args[2] or 0), _count(user.args[3])])
    if user.target is aten.sym_size.int:
        return _most([_rows_counted(reader, user) for reader in user.users])
    return None


def _rows_counted(reader: Node, size: Node) -> int | None:
    if reader.target is torch.sym_min:
        return _count(reader.args[reader.args[0] is size])
    # The bounds that tracing asserts of every such size hold for a smaller one too.
    is_bound = (reader.target is operator.le and reader.args[0] is size) or (
        reader.target is operator.ge and reader.args[1] == 0
    )
    return 0 if is_bound and all(user.target is aten._assert_scalar.default for user in reader.users) else None
