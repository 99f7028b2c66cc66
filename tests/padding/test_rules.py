"""Each rule against eager, in a graph for Inductor and in one of core ATen, with no row left, some and all."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.decomposition import select_decomp_table
from torchvision.ops import batched_nms, nms, roi_align, roi_pool

import inductor_detops
from inductor_detops.ops import fast_nms, nms_padded, nms_rotated
from inductor_detops.ops.inputs import Scene
from inductor_detops.padding.rewriting import Rewriter
from inductor_detops.passes.exit_early import exit_early
from tests.samples import assert_matches
from tests.samples.implementations import TINY

pytestmark = pytest.mark.usefixtures("enabled")
MAPS = Scene(TINY).maps(4)


def run_padded(function, *, for_inductor=True):
    """Holds the function to eager. Returns the graph's code, and why the host had to wait each time."""
    waits, graphs = [], []

    def rewrite(graph, _inputs):
        exit_early(graph, inductor_detops.Settings())
        Rewriter(graph, torch.device("cpu"), lambda _, why: waits.append(why), for_inductor=for_inductor).run()
        graphs.append(graph.code)
        return make_boxed_func(graph)

    table = select_decomp_table() if for_inductor else torch.export.default_decompositions().materialize()
    compiled = torch.compile(function, backend=aot_autograd(fw_compiler=rewrite, decompositions=table), fullgraph=True)
    boxes, scores, classes = Scene(TINY).candidates()
    for shift in (0, 0.49, -0.45, 0.6, -0.6):
        assert_matches(
            compiled(boxes, scores + shift, classes), function(boxes, scores + shift, classes), f"at {shift}"
        )
    (code,) = graphs
    return code, waits


def two_filters(boxes, scores, classes):
    return boxes[scores > 0.5], classes[scores < 0.3]


def filters_then_nms(boxes, scores, classes):
    boxes, classes, scores = boxes[scores > 0.5], classes[scores > 0.5], scores[scores > 0.5]
    (wide,) = torch.where(boxes[:, 2] - boxes[:, 0] > 3)
    keep = batched_nms(boxes[wide], scores[wide], classes[wide], 0.5)
    return boxes[wide][keep[:7]], wide[keep[:3]]


def mask_of_two_axes(boxes, scores, classes):
    return (boxes[scores > 0.5].T > 30).nonzero()


def mask_on_the_second_axis(boxes, scores, classes):
    return boxes.T[:, scores > 0.5].sum(0)


def negative_indices(boxes, scores, classes):
    kept = boxes[scores > 0.5]
    return kept[-1 - torch.arange(kept.shape[0])]


def joined_and_split(boxes, scores, classes):
    first, second = boxes[scores > 0.5], boxes[scores < 0.3]
    joined = torch.cat([first, boxes[:2], second]).softmax(1)
    return joined, *(-part for part in joined.split([second.shape[0], 2, first.shape[0]]))


def reshaped_across_the_padding(boxes, scores, classes):
    kept = boxes[scores > 0.5]
    return kept.flatten(), kept.T.flatten(), torch.cat([kept, -kept]).reshape(2, kept.shape[0], 4)


def best_of_those_left(boxes, scores, classes):
    left = scores[scores > 0.5]
    left = torch.where(left == left.new_tensor(0.975), -math.inf, left)
    return tuple(left.topk(torch.sym_min(5, left.shape[0])))


def sorted_both_ways(boxes, scores, classes):
    odd = torch.tensor([math.nan, -math.inf, math.inf])[classes][scores > 0.5]
    keys = (odd, classes[scores > 0.5], odd > 0)
    return [each for key in keys for down in (True, False) for each in key.sort(stable=True, descending=down)]


def divided_by_integers(boxes, scores, classes):
    divisors = classes[(scores > 0.5) & (classes > 0)]
    return (
        torch.full_like(divisors, 7) // divisors,
        torch.full_like(divisors, 7) % divisors,
        torch.remainder(7, divisors),
    )


def gathered(boxes, scores, classes):
    kept, labels = boxes[scores > 0.5], classes[scores > 0.5]
    return kept.gather(1, labels[:, None]), boxes.index_select(0, labels)


def pooled_survivors(boxes, scores, classes):
    keep = nms(boxes[scores > 0.5], scores[scores > 0.5], 0.5)[:6]
    rois = F.pad(boxes[scores > 0.5][keep], (1, 0))
    pooled = roi_align(MAPS, rois, 3, 0.25) + roi_pool(MAPS, rois, 3, 0.25)
    return F.conv2d(pooled, MAPS[0, :, :2, :2][None]).flatten(1) @ MAPS[0, 0, :4, :3]


def rotated_survivors(boxes, scores, classes):
    turned, scores = F.pad(boxes, (0, 1), value=30)[scores > 0.5][:12], scores[scores > 0.5][:12]
    return nms_rotated(turned, scores, 0.3), fast_nms(turned[:, :4], scores, 0.3)


def fixed_number_of_survivors(boxes, scores, classes):
    return nms_padded(boxes[scores > 0.5], scores[scores > 0.5], 0.5, output_size=30, score_threshold=0.6)


def count_as_a_tensor(boxes, scores, classes):
    return torch.full((), boxes[scores > 0.5].shape[0])


PADDED = [
    *(two_filters, filters_then_nms, mask_of_two_axes, mask_on_the_second_axis, negative_indices, joined_and_split),
    *(reshaped_across_the_padding, best_of_those_left, sorted_both_ways, divided_by_integers, gathered),
    *(pooled_survivors, rotated_survivors, fixed_number_of_survivors, count_as_a_tensor),
]


@pytest.mark.parametrize("for_inductor", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", PADDED)
def test_only_the_results_are_waited_for(function, for_inductor):
    code, waits = run_padded(function, for_inductor=for_inductor)
    assert set(waits) <= {"the caller gets it"}
    assert "aten.nonzero" not in code and "batched_nms.default" not in code and "torchvision.nms" not in code


def test_a_chain_of_counts_is_one_wait_and_its_nms_stops_early():
    code, _ = run_padded(filters_then_nms)
    assert code.count("_local_scalar_dense.default") in (1, 2)  # An older torch gives each slice a size of its own.
    (call,) = (line for line in code.splitlines() if "masked_nms.default" in line)
    assert ", 7);" in call


@pytest.mark.parametrize(
    ("of_kept", "reason"),
    [
        (lambda kept: kept.sum(0), "it mixes the rows"),
        (lambda kept: kept.flip(0), "it mixes the rows"),
        (lambda kept: kept.cumsum(0), "it mixes the rows"),
        (lambda kept: F.pad(kept, (0, 0, 0, 1)), "it mixes the rows"),
        (lambda kept: kept.T @ kept, "it mixes the rows"),
        (lambda kept: kept[:, :1] - kept[:, 0], "two of its sizes depend on data"),
        (lambda kept: kept * kept.shape[0], "its other is a count"),
        (lambda kept: kept @ MAPS[0, 0, :4], "the model sets no limit to its rows"),
        (lambda kept: kept[:, :1].expand(-1, 2**20)[:, :: 2**19], "its padding would take too much memory"),
        (lambda kept: kept.new_zeros(40, 4).index_copy(0, torch.arange(kept.shape[0]), kept), "it has no padded form"),
    ],
)
def test_any_other_op_gets_the_rows_themselves(of_kept, reason):
    _, waits = run_padded(lambda boxes, scores, classes: of_kept(boxes[scores > 0.5]))
    assert waits == [reason]


def written_into_a_buffer(boxes, scores, classes):
    best = scores[scores > 0.5][:7]
    torch._check(best.shape[0] <= 7)  # An older torch does not know that of a slice.
    values, flags = scores.new_zeros(7), scores.new_zeros(7)
    values[: best.shape[0]], flags[: best.shape[0]] = best, 1
    return values, flags


def view_of_an_input(boxes, scores, classes):
    count = scores[scores > 0.5][:7].shape[0]
    return scores[3 : count + 3], boxes[:count, 2]


def read_by_its_strides(boxes, scores, classes):
    column = boxes[scores > 0.5][:, 1]
    return column.as_strided(column.shape, column.stride())


def in_threes(boxes, scores, classes):
    return scores[(classes > 2) | (torch.arange(40) < 6)].view(-1, 3) + 1


def as_long_as_another(boxes, scores, classes):
    return boxes[classes >= 0][:7] + boxes[:7], boxes[torch.arange(40) < 3][:7] + boxes[:3]


@pytest.mark.parametrize(
    "function", [written_into_a_buffer, view_of_an_input, read_by_its_strides, in_threes, as_long_as_another]
)
def test_what_holds_of_the_sizes_but_not_of_their_bounds(function):
    _, waits = run_padded(function)
    assert set(waits) - {"the caller gets it"}


def test_results_that_share_memory_still_do():
    def both(boxes, scores, classes):
        kept = boxes[scores > 0.5]
        return kept, kept[:, :2]

    def rewrite(graph, _inputs):
        Rewriter(graph, torch.device("cpu"), lambda *_: None, for_inductor=True).run()
        assert "aten.cumsum" in graph.code
        return make_boxed_func(graph)

    compiled = torch.compile(both, backend=aot_autograd(fw_compiler=rewrite), fullgraph=True)
    results = [function(*Scene(TINY).candidates()) for function in (compiled, both)]
    for _, corners in results:
        corners.mul_(2)
    assert_matches(*results)


def test_masks_that_differ_stay_apart_though_their_counts_must_agree():
    _, waits = run_padded(lambda boxes, scores, _: torch.stack([scores[scores > 0.5], scores[scores.flip(0) > 0.5]]))
    assert waits


def test_a_check_of_a_count_is_still_made():
    def checked(boxes, scores, classes):
        kept = boxes[scores > 0.5]
        torch._check(kept.shape[0] <= 39)
        return kept.sum(1)

    with pytest.raises(RuntimeError, match="<= 39"):
        run_padded(checked)


def test_an_index_past_the_last_row_is_still_an_error():
    def fourth(boxes, scores, classes):
        return boxes[scores > 0.5][classes[:1] + 3]

    def rewrite(graph, _inputs):
        Rewriter(graph, torch.device("cpu"), lambda _, why: pytest.fail(why), for_inductor=True).run()
        return make_boxed_func(graph)

    compiled = torch.compile(fourth, backend=aot_autograd(fw_compiler=rewrite), fullgraph=True)
    boxes, scores, classes = Scene(TINY).candidates()
    assert_matches(compiled(boxes, scores, classes), fourth(boxes, scores, classes))
    with pytest.raises(IndexError):
        compiled(boxes, scores - 0.45, classes)
