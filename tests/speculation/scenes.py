import contextlib
from unittest import mock

import torch

from inductor_detops.speculation.history import History


def scene(passing):
    """Forty boxes, of which so many have a score above 0.5."""
    generator = torch.Generator().manual_seed(passing)
    boxes, scores = torch.rand(40, 4, generator=generator).cumsum(1), torch.rand(40, generator=generator) * 0.4
    scores[:passing] += 0.55
    return boxes, scores


@contextlib.contextmanager
def ran_compiled():
    """Yields a function that says whether a graph with a guess ran to its end in the block."""
    with mock.patch.object(History, "note_hit", autospec=True, side_effect=History.note_hit) as hit:
        yield lambda: hit.called
