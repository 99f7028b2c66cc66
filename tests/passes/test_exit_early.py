import pytest
import torch
from torchvision.ops import batched_nms, nms

from inductor_detops.lowerings import nms as lowering
from inductor_detops.ops import nms_padded
from tests.compiling import no_eager_kernels


def _inputs(count, spread, scores):
    generator = torch.Generator().manual_seed(count)
    corners = torch.randint(spread, (count, 2), generator=generator).float()
    ranks = torch.randint(scores, (count,), generator=generator).float()
    return torch.cat([corners, corners + 20], 1), ranks, torch.randint(3, (count,), generator=generator)


def _readers(boxes, scores, classes):
    head, two, counted, tail, whole = (nms(boxes, scores, 0.1 * step) for step in range(1, 6))
    by_class = batched_nms(boxes, scores, classes, 0.3)
    return head[:7], two[2:5], two[:9], counted[:7], scores.new_ones(counted.shape[0]), tail[:-1], whole, by_class[:30]


@torch._inductor.config.patch(fx_graph_cache=False)
def test_only_a_result_that_is_read_from_its_head_stops_early(enabled, monkeypatch):
    sizes, suppress = [], lowering._suppress
    monkeypatch.setattr(lowering, "_suppress", lambda *args: sizes.append(int(args[3])) or suppress(*args))
    compiled = torch.compile(_readers, fullgraph=True)
    for spread in (1, 30, 2000):
        inputs = _inputs(500, spread, 10**6)
        torch.testing.assert_close(compiled(*inputs), _readers(*inputs))
    assert sorted(sizes) == [7, 9, 30, 500, 500, 500]
    with no_eager_kernels():
        compiled(*inputs)


@torch._inductor.config.patch(fx_graph_cache=False)
def test_a_limit_behind_a_filter_is_never_above_the_number_of_boxes(enabled, monkeypatch):
    def best(boxes, scores, _):
        chosen = scores > 10
        return [nms(boxes[chosen], scores[chosen], limit / 10**10)[:limit] for limit in (7, 10**9)]

    sizes, suppress = [], lowering._suppress
    monkeypatch.setattr(lowering, "_suppress", lambda *args: sizes.append(args[3]) or suppress(*args))
    inputs = _inputs(500, 100, 100)
    torch.testing.assert_close(torch.compile(best, fullgraph=True)(*inputs), best(*inputs))
    assert sorted(size.subs(*size.free_symbols, 20) for size in sizes) == [7, 20]


def test_a_users_check_of_the_count_still_sees_all_survivors(enabled):
    def few(boxes, scores, _):
        keep = nms(boxes, scores, 0.5)
        torch._check(keep.shape[0] <= 5)
        return keep[:3]

    with pytest.raises(RuntimeError, match="<= 5"):
        torch.compile(few, fullgraph=True)(*_inputs(20, 2000, 100))


@pytest.mark.parametrize("scores", [1, 5, 10**6], ids=["equal", "tied", "distinct"])
def test_the_best_few_boxes_give_the_survivors_of_all(enabled, scores):
    def first(boxes, scores, classes):
        return [nms_padded(boxes, scores, 0.3, output_size=size, classes=classes) for size in (0, 1, 10, 100)]

    compiled = torch.compile(first, fullgraph=True)
    # From boxes of which three survive, through several rounds of the kernel, to one round.
    for spread in (1, 15, 40, 70, 5000):
        inputs = _inputs(6000, spread, scores)
        torch.testing.assert_close(compiled(*inputs), first(*inputs))
