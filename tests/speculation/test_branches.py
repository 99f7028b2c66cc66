"""Lines that branch on a count or on finiteness: one graph on usual input, and eager's answer on any other."""

import pytest
import torch
from torchvision.ops import nms

import inductor_detops
from tests.compiling import graphs_at_most, no_eager_kernels
from tests.speculation.scenes import scene


def early_return(boxes, scores):
    boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
    if len(boxes) == 0:
        return None
    return boxes[nms(boxes, scores, 0.5)], scores.max(), boxes[0]


def post_process(batch_boxes, batch_scores, max_nms=30):
    found = [torch.zeros(0, 4)] * len(batch_boxes)
    for index, (boxes, scores) in enumerate(zip(batch_boxes, batch_scores, strict=True)):
        valid = torch.isfinite(boxes).all(dim=1) & torch.isfinite(scores)
        if not valid.all():
            boxes, scores = boxes[valid], scores[valid]
        boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
        n = boxes.shape[0]
        if not n:
            continue
        if n > max_nms:
            best = scores.argsort(descending=True)[:max_nms]
            boxes, scores = boxes[best], scores[best]
        found[index] = boxes[nms(boxes, scores, 0.5)]
    return found


def test_an_early_return():
    compiled = inductor_detops.compile(early_return, fullgraph=True)
    with graphs_at_most(1):
        for passing in (0, 20, 1, 0, 40):  # The first is the rare one.
            torch.testing.assert_close(compiled(*scene(passing)), early_return(*scene(passing)))
    with no_eager_kernels():
        compiled(*scene(7))


@pytest.mark.parametrize("options", [{}, pytest.param({"cpp_wrapper": True}, marks=pytest.mark.slow)])
def test_a_loop_over_images_with_each_kind_of_branch(options, caplog):
    def batch(*counts):
        return [torch.stack(parts) for parts in zip(*map(scene, counts), strict=True)]

    compiled, broken = inductor_detops.compile(post_process, fullgraph=True, options=options), batch(9, 9)
    broken[0][1, 2, 3], broken[1][1, 0] = torch.nan, torch.inf
    with graphs_at_most(1):
        for given in (batch(20, 1), batch(5, 0), batch(31, 30), broken):
            torch.testing.assert_close(compiled(*given), post_process(*given))
    with no_eager_kernels():
        compiled(*batch(30, 3))
    first = post_process.__code__.co_firstlineno
    assert [message for message in caplog.messages if "guess" in message or "rare" in message] == [
        f"Data took the rare side at {__file__}:{first + line}, so the call ran again in eager, as each such call will."
        for line in (8, 10, 4)
    ]
