"""Lets an NMS stop at ``k`` survivors if the graph reads no more than ``keep[:k]``.

The op's size then stands for the smaller count, so nothing may read the count but through ``min(count, k)``.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._compat.shapes import is_known
from .._core.settings import Settings
from ..lowerings.nms import MOST_READ
from ..ops.nms import fake_keep
from .nodes import op_calls, value_of

aten = torch.ops.aten


def exit_early(module: GraphModule, settings: Settings) -> None:
    for call in op_calls(module):
        if call.op.fake is fake_keep:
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
    is_asserted = all(user.target is aten._assert_scalar.default for user in reader.users)
    return 0 if is_asserted and _always_holds(reader, size) else None


def _always_holds(comparison: Any, size: Any) -> bool:
    """Whether it says no more than that there are from none to all of the boxes, or as many as a slice of them has."""
    if comparison.target is operator.le and comparison.args[1] is size:  # An older torch gives a slice its own size.
        part = comparison.args[0]
        return getattr(part, "target", None) is aten.sym_size.int and part.args[0] in size.args[0].users
    boxes = value_of(size.args[0].args[0]).shape[0]
    if comparison.target not in (operator.le, operator.ge) or comparison.args[0] is not size:
        return False
    bound = map_arg(comparison.args[1], value_of)
    return is_known(bound >= boxes if comparison.target is operator.le else bound <= 0)
