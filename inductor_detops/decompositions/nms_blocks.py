"""Exact greedy non-maximum suppression of ranked upright boxes, written to be fast when it runs op by op.

A step gathers the undecided boxes. The first few of each class are its *leaders*, and each box gets its IoU with the
leaders of its class. A leader that no earlier one overlaps is kept, and what it overlaps is dropped. So a step decides
at least the best box of every class, and no tensor is larger than the number of boxes times that of a class's leaders.

ATen's loops over booleans take several times as long as those over floats. So a condition on pairs is a float that is
positive where it holds, ``minimum`` is its "and", and ``amax`` its "any".
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tracing import while_loop

_PAIRS_IN_A_STEP = 1 << 16  # They stay in the cache.
_ROUND, _MOST_LEADERS = 32, 128  # ATen's loops take 32 floats at a time, and the rest of a row one by one.
_NO_RANK = 1 << 53


def survivors(
    corners: Tensor,
    threshold: Tensor,
    candidates: Tensor,
    groups: Tensor | None = None,
    enough: tuple[int, Tensor] | None = None,
) -> Tensor:
    """Which of the candidates survive.

    Args:
        corners: Class after class, and by decreasing score within each.
        threshold: Of their dtype.
        groups: An integer for each box's class, which never decreases.
        enough: A count, and each box's rank among all classes. Only that many of the best survivors are certain.
    """
    x1, y1, x2, y2 = (column.clone() for column in corners.unbind(1))
    fields = [x1, y1, x2, y2, (x2 - x1) * (y2 - y1), *([] if groups is None else [groups])]
    slots = torch.arange(_leaders(corners, groups), device=corners.device)
    state, constants = (candidates, torch.zeros_like(candidates)), (slots, slots.to(corners.dtype), threshold, *fields)
    if enough is None:
        return while_loop(_unfinished, _step, state, constants)[1]
    count, ranks = enough
    return while_loop(_too_few, _counted_step, state, (ranks.new_full((), count), ranks, *constants))[1]


def _leaders(corners: Tensor, groups: Tensor | None) -> int:
    """It is read from a tensor, which makes it a plain symbol, as a loop's sizes must be."""
    most = torch.full((), _PAIRS_IN_A_STEP // (corners.shape[0] + 1), device=corners.device)
    if groups is not None:
        most = most.minimum(pad(_places(groups), (0, 1)).amax(0))
    count = ((most // _ROUND + 1) * _ROUND).clamp(max=_MOST_LEADERS).item()
    torch._check(count >= _ROUND)
    return count  # type: ignore[return-value]


def _places(groups: Tensor) -> Tensor:
    """How many of its class come before each box."""
    return torch.arange(groups.shape[0], device=groups.device) - torch.searchsorted(groups, groups)


def _unfinished(undecided: Tensor, *_: Tensor) -> Tensor:
    return undecided.any()


def _too_few(undecided: Tensor, kept: Tensor, enough: Tensor, ranks: Tensor, *_: Tensor) -> Tensor:
    first_undecided = pad(torch.where(undecided, ranks, _NO_RANK), (0, 1), value=_NO_RANK).amin(0)
    return undecided.any() & ((kept & (ranks < first_undecided)).sum() < enough)


def _counted_step(undecided: Tensor, kept: Tensor, *constants: Tensor) -> tuple[Tensor, Tensor]:
    return _step(undecided, kept, *constants[2:])


def _step(undecided: Tensor, kept: Tensor, *constants: Tensor) -> tuple[Tensor, Tensor]:
    slots, real_slots, threshold, *fields = constants
    rest = undecided.nonzero().squeeze(1)
    x1, y1, x2, y2, area, *groups = (field.index_select(0, rest) for field in fields)
    places, of_leaders = _arrange(slots, rest.shape[0], *groups)

    def paired(op: Callable[[Tensor, Tensor], Tensor], values: Tensor) -> Tensor:
        return op(of_leaders(values), values.unsqueeze(1))

    width = (paired(torch.minimum, x2) - paired(torch.maximum, x1)).relu()
    intersection = width * (paired(torch.minimum, y2) - paired(torch.maximum, y1)).relu()
    overlaps = (intersection / (paired(torch.add, area) - intersection) - threshold).nan_to_num()
    # Only earlier leaders count. That also rules out the slots past the end of a class.
    overlaps = overlaps.minimum(places.to(area.dtype).unsqueeze(1) - real_slots)
    survives = (overlaps.amax(1) <= 0) & (places < slots.shape[0])
    spared = overlaps.minimum(of_leaders(survives.to(area.dtype))).amax(1) <= 0
    return undecided.scatter(0, rest, spared & ~survives), kept.scatter(0, rest, survives)


def _arrange(slots: Tensor, count: int, groups: Tensor | None = None) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Each box's place in its class, and a function from a value for each box to a row of its leaders' values."""
    if groups is None:
        shared = slots.clamp(max=count - 1)
        return torch.arange(count, device=slots.device), lambda values: values.index_select(0, shared)
    places = _places(groups)
    is_first = places == 0
    leaders, owners = (is_first.nonzero() + slots).clamp(max=count - 1), is_first.cumsum(0) - 1
    return places, lambda values: values[leaders].index_select(0, owners)
